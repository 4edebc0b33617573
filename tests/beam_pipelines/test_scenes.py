import json
import shutil

import h5py
import numpy as np
import pytest

import shardmill as sm
from shardmill.synthetic import write_scene
from tests.reference import read_directory_contents, read_rejections, run_command, write_h5

pytestmark = pytest.mark.slow

MEAN = "color_normal_mean.hdf5"
SMALL = {"side": 20, "grid": 4, "channels": 3}


def get_scene_paths(root, house, camera):
    voxels = root / house / "voxelgrid"
    render = root / house / "blenderproc" / f"{camera}.hdf5"
    return render, voxels / f"output_{camera}.hdf5", voxels / f"output_{camera}_loss_avg.hdf5"


def read_array(path, key):
    with h5py.File(path) as file:
        return file[key][()]


def rewrite_array(path, key, change):
    values = change(read_array(path, key))
    with h5py.File(path, "r+") as file:
        del file[key]
        if values is not None:
            file.create_dataset(key, data=values, compression="gzip")


def compute_expected_sample(root, house, camera, mean):
    """By the documented rules, in plain numpy."""
    render, voxels, loss = get_scene_paths(root, house, camera)
    normal = read_array(render, "normals")[..., :3].astype(np.float64) - mean
    return {
        "color": read_array(render, "colors")[..., :3].astype(np.float32),
        "normal": normal.astype(np.float32).transpose(2, 0, 1),
        "voxel": np.moveaxis(read_array(voxels, "encoded_voxelgrid").astype(np.float32), -1, 0),
        "lossmap": read_array(loss, "lossmap").astype(np.float32),
    }


def run_scenes(root, output, *flags, status=0):
    result = run_command("scenes", "--input", root, "--output", output, *flags)
    assert result.returncode == status, result.stderr
    assert "Traceback" not in result.stderr
    return result.stdout + result.stderr


def write_mean(path, side=20, seed=0):
    random = np.random.default_rng(seed)
    return write_h5(
        path, color=random.random((side, side, 3)), normal=random.random((side, side, 3))
    )


@pytest.fixture
def root(tmp_path):
    """Its name contains the substrings that the original script replaced by mistake."""
    root = tmp_path / "output_1 voxelgrid [é]"
    for camera in range(3):
        write_scene(root, "h", camera, seed=camera, **SMALL)
    return root


def test_real_renders_match_numpy_reference(tmp_path, samples):
    import tensorflow as tf

    root = tmp_path / "in"
    for camera in range(4):
        write_scene(root, "h", camera, seed=camera)
    for camera, name in enumerate(["0.hdf5", "1.hdf5", "colors_only.hdf5"]):
        shutil.copyfile(samples / "renders" / name, get_scene_paths(root, "h", camera)[0])

    run_scenes(root, tmp_path / "out")

    kept = [0, 1, 3]
    mean = read_array(tmp_path / "out" / MEAN, "normal")
    for key, name in (("normals", "normal"), ("colors", "color")):
        images = [read_array(get_scene_paths(root, "h", camera)[0], key) for camera in kept]
        np.testing.assert_allclose(
            read_array(tmp_path / "out" / MEAN, name), np.mean(images, axis=0), rtol=1e-15
        )
    records = tf.data.TFRecordDataset(str(tmp_path / "out" / "train_0.tfrecord"), "GZIP")
    for camera, record in zip(kept, records, strict=True):
        expected = compute_expected_sample(root, "h", camera, mean)
        spec = {
            name: tf.io.FixedLenFeature(array.shape, tf.float32) for name, array in expected.items()
        }
        for name, tensor in tf.io.parse_single_example(record, spec).items():
            np.testing.assert_array_equal(tensor.numpy(), expected[name], strict=True)
    assert [(line["source"], line["reason"]) for line in read_rejections(tmp_path / "out")] == [
        ("h/voxelgrid/output_2.hdf5", "missing key")
    ]


def test_output_is_independent_of_worker_count(tmp_path):
    for index in range(70):
        write_scene(
            tmp_path / "in",
            f"h{index // 12}",
            index % 12,
            seed=index,
            dark=index % 9 == 0,
            **SMALL,
        )
    for workers in (1, 2, 3):
        run_scenes(
            tmp_path / "in",
            tmp_path / str(workers),
            "--workers",
            workers,
            "--records-per-shard",
            25,
        )
    assert (
        read_directory_contents(tmp_path / "1")
        == read_directory_contents(tmp_path / "2")
        == read_directory_contents(tmp_path / "3")
    )
    assert sorted(path.name for path in tmp_path.glob("1/train*")) == [
        f"train_{n}.tfrecord" for n in range(3)
    ]


def insert_nan(values):
    values.flat[5] = np.nan
    return values


def set_nonzero_fraction(fraction, alpha):
    def change(colors):
        colors = np.full((20, 20, 3), 9, np.uint8)
        colors.flat[: round(colors.size * (1 - fraction))] = 0
        return np.dstack([colors, np.full((20, 20), alpha, np.uint8)])

    return change


def corrupt_chunk(path, key):
    with h5py.File(path, "r+") as file:
        file[key].id.write_direct_chunk((0,) * file[key].ndim, b"garbage")


FAULTS = [
    ("missing companion", lambda render, voxels, loss: loss.unlink()),
    ("missing key", lambda render, voxels, loss: rewrite_array(render, "normals", lambda _: None)),
    ("unreadable file", lambda render, voxels, loss: voxels.write_bytes(voxels.read_bytes()[:900])),
    ("corrupt data", lambda render, voxels, loss: corrupt_chunk(render, "colors")),
    ("corrupt data", lambda render, voxels, loss: corrupt_chunk(voxels, "encoded_voxelgrid")),
    (
        "wrong dtype",
        lambda render, voxels, loss: rewrite_array(render, "colors", lambda c: c / 255),
    ),
    (
        "wrong dtype",
        lambda render, voxels, loss: rewrite_array(render, "colors", lambda c: c.astype("u2")),
    ),
    (
        "wrong shape",
        lambda render, voxels, loss: rewrite_array(render, "normals", lambda n: n[:10]),
    ),
    (
        "wrong shape",
        lambda render, voxels, loss: rewrite_array(render, "colors", lambda c: c[..., :2]),
    ),
    (
        "wrong shape",
        lambda render, voxels, loss: rewrite_array(voxels, "encoded_voxelgrid", lambda v: v[0]),
    ),
    (
        "normal not finite",
        lambda render, voxels, loss: rewrite_array(render, "normals", insert_nan),
    ),
    (
        "voxel not finite",
        lambda render, voxels, loss: rewrite_array(voxels, "encoded_voxelgrid", insert_nan),
    ),
    (
        "does not fit",
        lambda render, voxels, loss: rewrite_array(loss, "lossmap", lambda m: m + 1e39),
    ),
    (
        "color under 80% non-zero",
        lambda render, voxels, loss: rewrite_array(
            render, "colors", set_nonzero_fraction(0.79, 255)
        ),
    ),
    (
        None,
        lambda render, voxels, loss: rewrite_array(render, "colors", set_nonzero_fraction(0.8, 0)),
    ),
    (
        None,
        lambda render, voxels, loss: rewrite_array(
            render, "normals", lambda n: np.dstack([n, n[..., 0] * np.nan]).astype("f4")
        ),
    ),
]


@pytest.mark.parametrize("given", [False, True])
def test_invalid_scenes_are_rejected_with_reason(tmp_path, root, given):
    for camera, (_, damage) in enumerate(FAULTS):
        write_scene(root, "z", camera, seed=camera, **SMALL)
        damage(*get_scene_paths(root, "z", camera))
    shutil.copy(root / "h/voxelgrid/output_0.hdf5", root / "h/voxelgrid/output_0_decoded.hdf5")

    flags = ["--mean", write_mean(tmp_path / "m.h5")] if given else []
    assert "--max_invalid allows 9" in run_scenes(root, tmp_path / "out", *flags, status=1)
    output_text = run_scenes(root, tmp_path / "out", *flags, "--max_invalid", "100%")

    assert {line["file"]: line["reason"] for line in read_rejections(tmp_path / "out")} == {
        f"z/voxelgrid/output_{camera}.hdf5": reason
        for camera, (reason, _) in enumerate(FAULTS)
        if reason
    }
    kept = [("h", 0), ("h", 1), ("h", 2), ("z", 14), ("z", 15)]
    assert json.loads((tmp_path / "out/manifest.json").read_text())["found"] == 19
    mean = read_array(tmp_path / "out" / MEAN, "normal")
    if not given:
        normals = [
            read_array(get_scene_paths(root, *scene)[0], "normals")[..., :3] for scene in kept
        ]
        np.testing.assert_allclose(mean, np.mean(normals, axis=0), rtol=1e-14)
    for scene, sample in zip(kept, sm.open(tmp_path / "out"), strict=True):
        np.testing.assert_equal(sample, compute_expected_sample(root, *scene, mean))
    assert "needs three" in output_text


@pytest.mark.parametrize("location", ["output", "root"])
def test_user_mean_file_is_used_and_not_overwritten(tmp_path, root, location):
    out = tmp_path / "out"
    path = write_mean((out if location == "output" else root) / MEAN)
    user_bytes = path.read_bytes()
    assert f"Using the mean images in {path}" in run_scenes(root, out)
    run_scenes(root, out, "--overwrite", "--num_shards", 2)
    assert path.read_bytes() == (out / MEAN).read_bytes() == user_bytes
    np.testing.assert_equal(
        sm.open(out)[0], compute_expected_sample(root, "h", 0, read_array(path, "normal"))
    )


def test_generated_mean_is_recomputed_unless_replaced(tmp_path, root):
    out = tmp_path / "out"
    run_scenes(root, out)
    first = read_array(out / MEAN, "normal")
    write_scene(root, "h", 3, seed=3, **SMALL)
    assert "Using the mean" not in run_scenes(root, out, "--overwrite")
    assert not np.array_equal(read_array(out / MEAN, "normal"), first)
    user_bytes = write_mean(out / MEAN).read_bytes()
    other = write_mean(tmp_path / "other.h5", seed=1)
    assert "different means" in run_scenes(root, out, "--overwrite", "--mean", other, status=2)
    run_scenes(root, out, "--overwrite")
    assert (out / MEAN).read_bytes() == user_bytes


def test_failures_publish_nothing(tmp_path, root):
    out = tmp_path / "out"
    assert "No file matches" in run_scenes(tmp_path / "nothing", out, status=1)
    assert "need (3, 20, 20)" in run_scenes(
        root, out, "--mean", write_mean(tmp_path / "m.h5", side=8), status=2
    )
    shutil.rmtree(root / "h" / "blenderproc")
    assert "3 missing companion" in run_scenes(root, out, status=1)
    assert [path.name for path in out.iterdir()] == [".shardmill"]
