import pytest

from shardmill.beam_pipelines.pyramid import load_config
from shardmill.core.errors import ShardmillError, UsageError
from tests.beam_pipelines.reference import framed, payloads_of, published, run

pytestmark = pytest.mark.slow

CONFIG = """\
NAME: bedroom
DATASET:
  FFHQ_SOURCE: {source}
  PATH: {directory}/out/set-r%02d.tfrecords.%03d
  SIZE: 12
  PART_COUNT: 3
  MAX_RESOLUTION_LEVEL: 3
  FLIP_IMAGES: maybe
TRAIN:
  LEARNING_RATES: [1e-3, .002]
"""


def make_images(level, count):
    return [bytes([level, n]) * 4**level for n in range(count)]


def write_inputs(directory, counts, source=None):
    for level, count in counts.items():
        (directory / f"set-r{level:02d}.tfrecords").write_bytes(framed(make_images(level, count)))
    source = source or directory / "set-r%02d.tfrecords"
    (directory / "a.yaml").write_text(CONFIG.format(directory=directory, source=source))
    return directory / "a.yaml"


def read_parts(directory):
    return {path.name: payloads_of(path) for path in directory.glob("out/set-*")}


def test_small_parts_are_exact_and_none_is_empty(tmp_path, capsys):
    run("pyramid", "--config-file", write_inputs(tmp_path, {2: 12, 3: 12}))
    assert read_parts(tmp_path) == {
        f"set-r0{level}.tfrecords.00{part}": make_images(level, 12)[4 * part : 4 * part + 4]
        for level in (2, 3)
        for part in range(3)
    }
    assert "Note" not in capsys.readouterr().out


def test_low_levels_and_records_beyond_size_are_copied(tmp_path, capsys):
    config = write_inputs(tmp_path, dict.fromkeys([1, 2, 3], 12))
    run("pyramid", "--config_file", config, "DATASET.PART_COUNT", 2, "--set", "DATASET.SIZE=7")
    assert read_parts(tmp_path)["set-r01.tfrecords.003"] == make_images(1, 12)[9:]
    assert len(read_parts(tmp_path)) == 12
    assert "will not see 6 records at the end of each level" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({2: 11, 3: 11}, r"SIZE is 12, but .*r02.tfrecords has 11 records"),
        ({2: 13, 3: 12}, r"(?s)differ in length.*r02.tfrecords has 13.*r03.tfrecords has 12"),
        ({2: 12, 3: 0}, r"r03.tfrecords: record 0 is missing"),
        ({2: 12}, r"no file .*r03.tfrecords for level 3"),
    ],
)
def test_record_count_mismatch_is_reported(tmp_path, counts, message):
    with pytest.raises(ShardmillError, match=message):
        run("pyramid", "--config_file", write_inputs(tmp_path, counts))
    assert published(tmp_path / "out") == []


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_parts_of_another_config_are_not_overwritten(tmp_path, flags):
    config = write_inputs(tmp_path, {2: 12, 3: 12})
    run("pyramid", "--config_file", config)
    before, renamed = read_parts(tmp_path), ["DATASET.PATH", tmp_path / "out/set-test-r%02d.%03d"]
    (tmp_path / "test").mkdir()
    other = write_inputs(tmp_path / "test", {2: 12, 3: 12})
    with pytest.raises(UsageError, match=r"another config.*a directory of its own"):
        run("pyramid", "--config_file", other, *renamed, *flags)
    assert read_parts(tmp_path) == before
    run("pyramid", "--config_file", config, *renamed, "--overwrite")
    assert sorted(read_parts(tmp_path).values()) == sorted(before.values())
    assert before.keys().isdisjoint(read_parts(tmp_path))


def test_preflight_detects_size_above_record_count(tmp_path):
    with pytest.raises(ShardmillError, match=r"Set DATASET\.SIZE to 11"):
        run("pyramid", "--config_file", write_inputs(tmp_path, {2: 11, 3: 11}), "--preflight")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["DATASET.SIZE", "many"], "DATASET.SIZE: .*'many'"),
        (["DATASET.PART_COUNT", "13"], "SIZE, 12, is less than PART_COUNT"),
        (["DATASET.PATH", "a-%02d"], "DATASET.PATH: expected a path with"),
        (["DATASET.FFHQ_SOURCE", "a-%s"], "DATASET.FFHQ_SOURCE: expected a path with"),
        (["DATASET.PART_CONT", "2"], "Did you mean 'DATASET.PART_COUNT'"),
        (["size", "2"], "Did you mean 'DATASET.SIZE'"),
        (["DATASET.SIZE"], "pairs"),
    ],
)
def test_invalid_override_raises_usage_error(tmp_path, overrides, message):
    with pytest.raises(UsageError, match=message):
        load_config(str(write_inputs(tmp_path, {})), overrides)


def test_unused_keys_are_not_checked(tmp_path):
    config = str(write_inputs(tmp_path, {}))
    unused = ["MODEL.LAYER_COUNT", "x", "DATASET.SIZE_TEST", "x", "DATASET.PATH_TEST", "x"]
    assert load_config(config, unused) == load_config(config)


def test_concatenated_parts_equal_input(samples, tmp_path):
    source = samples / "stylegan/custom_dataset-r%02d.tfrecords"
    overrides = ["DATASET.SIZE", 385, "DATASET.PART_COUNT", 4, "DATASET.MAX_RESOLUTION_LEVEL", 5]
    run("pyramid", "--config_file", write_inputs(tmp_path, {}, source), *overrides, workers=2)
    for level in range(2, 6):
        paths = sorted(tmp_path.glob(f"out/set-r0{level}.*"))
        assert [len(payloads_of(path)) for path in paths] == [96, 96, 96, 96, 1]
        original = source.with_name(source.name % level)
        assert b"".join(path.read_bytes() for path in paths) == original.read_bytes()


def test_beam_option_values_are_not_parsed_as_overrides(tmp_path):
    config = write_inputs(tmp_path, {2: 12, 3: 12})
    argv = ["--runner", "DirectRunner", "DATASET.PART_COUNT", 2, "--num_workers", 2, "LOW", -1]
    run("pyramid", "--config_file", config, *argv)
    assert [len(part) for part in read_parts(tmp_path).values()] == [6] * 4
