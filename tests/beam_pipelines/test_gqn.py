import gzip
import io
import pickle
import zipfile

import numpy as np
import pytest
from PIL import Image

from shardmill.cli.commands import verify
from shardmill.core.errors import ShardmillError, UsageError
from tests.beam_pipelines.reference import Example, framed, manifest_of, run

pytestmark = pytest.mark.slow

NAME, VIEWS = "rooms_ring_camera", 10


def encode_jpeg(seed, size=(64, 64)):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 255, (*size, 3), np.uint8)).save(
        content, "JPEG"
    )
    return content.getvalue()


def encode_scene(value, jpegs=None):
    example = Example()
    features = example.features.feature
    features["frames"].bytes_list.value.extend(jpegs or [encode_jpeg(value)] * VIEWS)
    features["cameras"].float_list.value.extend(value + np.arange(5 * VIEWS))
    return example.SerializeToString()


def write_inputs(base, files, mode="train"):
    directory = base / NAME / mode
    directory.mkdir(parents=True)
    for value, records in enumerate(files, 1):
        (directory / f"{value:03d}-of-900.tfrecord").write_bytes(framed(records))
    return directory


def read_camera_values(directory):
    """The first camera value of each scene. With arrays, the list is the file's fourth pickle."""
    values = {}
    for path in directory.iterdir():
        if path.name.endswith(".gz") or "pt" in path.name:
            with gzip.open(path) as file:
                scenes = [pickle.load(file) for _ in range(4)][-1]
            values[path.name] = [int(cameras[0, 0]) for _, cameras in scenes]
    return values


def load_with_torch(path, **options):
    import torch

    with gzip.open(path) as file:
        return torch.load(file, **options)


def test_batch_size_keeps_every_scene(tmp_path, capsys):
    directory = write_inputs(
        tmp_path, [map(encode_scene, range(5)), [encode_scene(9)], [encode_scene(20)]]
    )
    run("gqn", tmp_path, NAME, "-b", 2, "-n", 2, workers=2)
    assert read_camera_values(directory) == {
        "001-of-900-00.pt.gz": [0, 1],
        "001-of-900-01.pt.gz": [2, 3],
        "001-of-900-02.pt.gz": [4],
        "002-of-900-00.pt.gz": [9],
    }
    assert "--max_scenes 2" in capsys.readouterr().out
    run("gqn", tmp_path, NAME, "-b", 2, "-n", 3, "--append")
    assert read_camera_values(directory)["003-of-900-00.pt.gz"] == [20]
    assert len(read_camera_values(directory)) == 5


def test_max_scenes_and_min_scenes_are_counted(tmp_path):
    write_inputs(tmp_path, [[encode_scene(9)], map(encode_scene, range(5))], "test")
    flags = ["--mode", "test", "--batch-size", 3, "--max_scenes", 3, "--min_scenes", 2]
    run("gqn", "--base_dir", tmp_path, "--dataset", NAME, "--output", tmp_path / "out", *flags)
    assert read_camera_values(tmp_path / "out") == {"002-of-900.pt.gz": [0, 1, 2]}
    assert sorted(manifest_of(tmp_path / "out")["filtered"].values()) == [1, 2]


INVALID_SCENES = {
    "32 x 128 pixels": encode_scene(1, [encode_jpeg(0, (128, 32))] * VIEWS),
    "bad JPEG as view 9": encode_scene(1, [encode_jpeg(0)] * 9 + [encode_jpeg(0)[:-900]]),
    "bad JPEG as view 0": encode_scene(1, [b""] * VIEWS),
    "9 values of 'frames'": encode_scene(1, [encode_jpeg(0)] * 9),
    "not a tf.train.Example": b"\xff\xff",
}


def test_invalid_scenes_are_reported_and_write_no_file(tmp_path):
    directory = write_inputs(
        tmp_path,
        [[encode_scene(0), invalid, encode_scene(2)] for invalid in INVALID_SCENES.values()],
    )
    with pytest.raises(ShardmillError) as caught:
        run("gqn", tmp_path, NAME)
    lines = str(caught.value).splitlines()[1:-1]
    for value, (line, problem) in enumerate(zip(lines, INVALID_SCENES, strict=True), 1):
        assert f"00{value}-of-900.tfrecord[1]: record 1 " in line and problem in line
    assert read_camera_values(directory) == {}
    run("gqn", tmp_path, NAME, "--max_invalid", len(INVALID_SCENES))
    assert [*read_camera_values(directory).values()] == [[0, 2]] * len(INVALID_SCENES)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([".", "maze"], rf"(?s)Did you mean 'mazes'.*you can convert: {NAME} -m train\."),
        ([".", "jaco", "-n", 3], rf"jaco/train has no \*.tfrecord file.*: {NAME} -m train\."),
        ([".", NAME, "-m", "test"], rf"test has no .*: {NAME} -m train\."),
        ([f"{NAME}/train", NAME], r"Try the BASE_DIR .*/base\.$"),
        ([NAME, "."], "BASE_DIR comes first"),
    ],
)
def test_unknown_name_lists_available_datasets(tmp_path, monkeypatch, arguments, message):
    write_inputs(tmp_path / "base", [[encode_scene(0)]])
    monkeypatch.chdir(tmp_path / "base")
    with pytest.raises(ShardmillError, match=message):
        run("gqn", *arguments)


@pytest.mark.parametrize("name", ["jaco", "rooms_free_camera_with_object_rotations"])
def test_files_of_another_dataset_are_detected(tmp_path, name):
    write_inputs(tmp_path, [[encode_scene(0)]]).parent.rename(tmp_path / name)
    with pytest.raises(ShardmillError, match=f"10 views of 64 x 64 pixels, as in {NAME} or"):
        run("gqn", tmp_path, name, "--max_invalid", "100%")


def test_harmless_jpeg_warning_keeps_the_scene_and_its_pixels(tmp_path):
    padded = encode_jpeg(0)[:-2] + b"\1" * 20 + encode_jpeg(0)[-2:]
    directory = write_inputs(tmp_path, [[encode_scene(0), encode_scene(0, [padded] * VIEWS)]])
    run("gqn", tmp_path, NAME)
    (path,) = directory.glob("*.pt.gz")
    plain_scene, padded_scene = load_with_torch(path, weights_only=False)
    np.testing.assert_array_equal(padded_scene[0], plain_scene[0])


def test_gqn_rejects_only_invalid_first_record(tmp_path):
    directory = write_inputs(tmp_path, [[INVALID_SCENES["9 values of 'frames'"], encode_scene(2)]])
    run("gqn", tmp_path, f"{NAME}/", "--max_invalid", 1)
    assert read_camera_values(directory) == {"001-of-900.pt.gz": [2]}


@pytest.mark.parametrize(("first", "sibling"), [("out", "out-test"), ("out/train", "out/test")])
def test_output_of_other_mode_is_not_replaced(tmp_path, first, sibling):
    write_inputs(tmp_path, [[encode_scene(0)]])
    write_inputs(tmp_path, [[encode_scene(1)]], "test")
    run("gqn", tmp_path, NAME, "--output", tmp_path / first)
    for flags in [], ["--overwrite"], ["--append"]:
        with pytest.raises(UsageError, match="holds the train scenes") as caught:
            run("gqn", tmp_path, NAME, "-m", "test", "--output", tmp_path / first, *flags)
        assert str(caught.value).endswith(f"with --output {tmp_path / sibling}")
    run("gqn", tmp_path, NAME, "-m", "test", "--output", tmp_path / sibling)
    assert read_camera_values(tmp_path / first) == {"001-of-900.pt.gz": [0]}
    assert read_camera_values(tmp_path / sibling) == {"001-of-900.pt.gz": [1]}


def test_tensors_load_as_weights_and_equal_tensorflows_decode(tmp_path):
    directory = write_inputs(
        tmp_path, [[encode_scene(0), INVALID_SCENES["bad JPEG as view 9"], encode_scene(2)]]
    )
    run("gqn", tmp_path, NAME, "--tensors", "--max_invalid", 1)
    import tensorflow as tf

    scenes = load_with_torch(directory / "001-of-900.pt.gz", weights_only=True)
    for (frames, cameras), value in zip(scenes, [0, 2], strict=True):
        np.testing.assert_array_equal(
            frames, [tf.io.decode_jpeg(encode_jpeg(value)).numpy()] * VIEWS
        )
        np.testing.assert_array_equal(cameras, value + np.arange(50).reshape(VIEWS, 5))


def test_tensor_files_are_valid_archives_with_equal_bytes_on_any_worker_count(tmp_path):
    import torch

    camera_values = [0, 0, *range(1, 70)]
    write_inputs(tmp_path, [map(encode_scene, camera_values), [encode_scene(9)]])
    paths = [tmp_path / f"out{workers}" / "001-of-900.pt.gz" for workers in (1, 2)]
    for workers, path in enumerate(paths, 1):
        run("gqn", tmp_path, NAME, "--tensors", "--output", path.parent, workers=workers)
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert verify.main([str(paths[0].parent)]) == 0
    archive_path = tmp_path / "scenes.pt"
    archive_path.write_bytes(gzip.decompress(paths[0].read_bytes()))
    with zipfile.ZipFile(archive_path) as archive:
        assert archive.testzip() is None
    for scenes in load_with_torch(paths[0]), torch.load(archive_path, mmap=True):
        assert [int(cameras[0, 0]) for _, cameras in scenes] == camera_values
        assert all(cameras.numpy().flags.aligned for _, cameras in scenes)
        assert len({frames.untyped_storage().data_ptr() for frames, _ in scenes}) == len(scenes)


def test_real_scenes_load_with_torch(samples, tmp_path):
    run("gqn", samples / "gqn", "shepard_metzler_5_parts", "--output", tmp_path)
    scenes = load_with_torch(tmp_path / "001-of-900.pt.gz", weights_only=False)
    expected = np.load(samples / "gqn/expected_tf_default_decode.npz")
    assert type(scenes) is list and all(type(item) is tuple for item in scenes)
    frames, cameras = map(np.stack, zip(*scenes, strict=True))
    np.testing.assert_array_equal(frames, expected["images"], strict=True)
    np.testing.assert_array_equal(cameras, expected["poses"], strict=True)
    assert scenes[0][0].flags.writeable


def test_verify_does_not_suggest_source_comparison(tmp_path, capsys):
    directory = write_inputs(tmp_path, [[encode_scene(0)]])
    run("gqn", tmp_path, NAME)
    assert verify.main([str(directory)]) == 0
    assert "--source" not in capsys.readouterr().out
    with pytest.raises(UsageError, match="weights_only=False"):
        verify.main([str(directory), "--source"])


def test_flags_may_be_mixed_with_positionals(tmp_path):
    directory = write_inputs(tmp_path, [[encode_scene(0), encode_scene(1)]])
    run("gqn", "--job_name", "a", tmp_path, "-b", 1, "--no_pipeline_type_check", NAME)
    assert read_camera_values(directory) == {"001-of-900-00.pt.gz": [0], "001-of-900-01.pt.gz": [1]}
