"""TFRecord files and datasets as inputs of `convert`, `stream` and `init`."""

import numpy as np
import pytest
import tensorflow as tf
import yaml
from PIL import Image

import shardmill
from shardmill import ShardmillError
from shardmill.cli.commands import init, verify
from shardmill.dataset.value_types import get_value_types
from shardmill.sources.tfrecords.examples import ExampleSource
from tests.reference import (
    compute_x,
    convert,
    read_column,
    read_rejections,
    write_h5,
    write_numbered_rows,
)

pytestmark = pytest.mark.slow


def encode_example(**values):
    """None is a feature with no kind."""
    example = tf.train.Example()
    for name, items in values.items():
        feature = example.features.feature[name]
        if items is not None:
            kind = {"S": "bytes_list", "f": "float_list"}.get(np.array(items or [0]).dtype.kind)
            getattr(feature, kind or "int64_list").value.extend(items)
    return example.SerializeToString()


def write_records(path, payloads, compression=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for payload in payloads:
            writer.write(payload)
    return path


def encode_visits(ids):
    return [
        encode_example(id=[i], patient=[b"p%d" % (i // 5)], x=[i * 1.0, i % 4 * 1.0]) for i in ids
    ]


@pytest.mark.parametrize("compression", ["", "GZIP", "ZLIB"])
def test_foreign_file_is_filtered_normalized_and_split_by_feature(tmp_path, compression):
    path, output = (
        write_records(tmp_path / "in/a", encode_visits(range(200)), compression),
        tmp_path / "out",
    )
    (tmp_path / "in/README.md").write_text("Visits")
    keys = {"split": {"train": 0.6, "test": 0.4}, "group_by": "patient", "normalize": {"x": {}}}
    manifest = convert(output, path.parent, steps=[{"min_nonzero": {"x": 1}}], **keys)
    train, test = (read_column(output, "id", split) for split in ("train", "test"))
    assert sorted([*train, *test]) == [i for i in range(200) if i % 4]
    assert len(test)
    assert set(train // 5).isdisjoint(test // 5)
    raw = np.stack([train, train % 4], axis=1)
    expected = (raw - raw.mean()) / raw.std()
    np.testing.assert_allclose(read_column(output, "x", "train"), expected, atol=1e-5)
    assert (manifest.found, manifest.rejected) == (200, 50)
    assert verify.main([str(output), "--all"]) == 0


def test_missing_values_and_varying_lists(tmp_path):
    payloads = [
        encode_example(count=[3], size=[1.5], name=[b"a"], boxes=[1.0, 2.0]),
        encode_example(count=None, size=None, name=None, boxes=None),
        encode_example(count=[], boxes=[3.0]),
    ]
    path = write_records(tmp_path / "a.tfrecord", payloads * 4)
    convert(tmp_path / "out", path)
    samples = list(shardmill.open(tmp_path / "out"))[:3]
    np.testing.assert_equal([s["count"] for s in samples], [3.0, np.nan, np.nan])
    np.testing.assert_equal([s["size"] for s in samples], [1.5, np.nan, np.nan])
    assert [s["name"] for s in samples] == [b"a", b"", b""]
    assert [s["boxes"].tolist() for s in samples] == [[1, 2], [], [3]]

    features = {"n": {"path": "count", "fill_value": -1}}
    convert(tmp_path / "filled", path, features=features, normalize={"n": {"method": "minmax"}})
    assert shardmill.open(tmp_path / "filled").statistics["n"].mean == 3


def test_raw_bytes_are_decoded_by_dtype_and_shape(tmp_path):
    images = np.arange(1, 61, dtype="<u2").reshape(10, 2, 3) + 256
    payloads = [encode_example(data=[image.tobytes()], other=[1]) for image in images]
    features = {"image": {"path": "data", "dtype": "uint16", "shape": [2, 3]}}
    convert(tmp_path / "out", write_records(tmp_path / "a", payloads), features=features)
    np.testing.assert_array_equal(read_column(tmp_path / "out", "image"), images, strict=True)


def test_only_invalid_records_are_rejected(tmp_path):
    invalid = {
        "unsupported data": b"\x08\x01",
        "wrong shape": encode_example(id=[1, 2], patient=[b"p"], x=[0.0, 0.0]),
        "missing values": encode_example(patient=[b"p"], x=[0.0, 0.0]),
        "extra key": encode_example(id=[1], patient=[b"p"], x=[0.0, 0.0], y=[1]),
    }
    payloads = [*encode_visits(range(20)), *invalid.values(), *encode_visits(range(20, 40))]
    convert(tmp_path / "out", write_records(tmp_path / "a", payloads), max_invalid=4)
    assert read_column(tmp_path / "out", "id").tolist() == list(range(40))
    assert [entry["reason"] for entry in read_rejections(tmp_path / "out")] == list(invalid)


def test_large_file_is_searched_and_read_by_several_workers(tmp_path):
    path = write_records(tmp_path / "a", encode_visits(range(3000)))
    convert(
        tmp_path / "out", path, source=ExampleSource(scout_bytes=20_000), workers=2, num_shards=3
    )
    assert read_column(tmp_path / "out", "id").tolist() == list(range(3000))


@pytest.fixture
def dataset(tmp_path):
    keys = {"split": {"train": 0.7, "test": 0.3}, "group_by": "id", "records_per_shard": 40}
    steps = [{"cast": {"x": "float16", "id": "uint8"}}, {"reshape": {"x": [2, 2]}}]
    convert(tmp_path / "first", write_numbered_rows(tmp_path / "in", 200), steps=steps, **keys)
    return tmp_path / "first"


def test_dataset_keeps_dtypes_shapes_and_splits(dataset, tmp_path):
    output = tmp_path / "out"
    manifest = convert(output, dataset, steps=[{"min_nonzero": {"x": 1}}])
    assert manifest.features == shardmill.open(dataset, "train").manifest.features
    for split in ("train", "test"):
        ids = read_column(dataset, "id", split)
        np.testing.assert_array_equal(read_column(output, "id", split), ids[ids > 0], strict=True)
        streamed = [sample["id"] for sample in shardmill.stream({"input": dataset}, split)]
        assert streamed == ids.tolist()
    assert convert(output, dataset, steps=[{"min_nonzero": {"x": 1}}]) == manifest
    assert verify.main([str(output), "--all"]) == 0


def test_dataset_is_split_anew_only_with_a_grouping(dataset, tmp_path):
    output, keys = tmp_path / "out", {"split": {"train": 0.5, "val": 0.5}, "features": ["id", "x"]}
    with pytest.raises(ShardmillError, match="may hold related samples"):
        convert(output, dataset, **keys)
    convert(output, dataset, group_by="id", **keys)
    ids = [read_column(output, "id", split) for split in ("train", "val")]
    assert sorted(np.concatenate(ids)) == list(range(200))
    np.testing.assert_array_equal(read_column(output, "x", "val").reshape(-1, 4), compute_x(ids[1]))


def test_dataset_with_a_missing_shard_is_an_error(dataset, tmp_path):
    (dataset / "train-00001.tfrecord.gz").unlink()
    with pytest.raises(ShardmillError, match="lacks 1 of the shards"):
        convert(tmp_path / "out", dataset)


def test_append_adds_new_shards_and_accepts_an_empty_glob(dataset, tmp_path):
    output = tmp_path / "out"
    first = convert(output, dataset, append=True, root=tmp_path)
    assert convert(output, tmp_path / "none/*", append=True, root=tmp_path) == first
    values = {"id": np.array([1, 2], np.uint8), "x": np.ones((2, 2, 2), np.float16)}
    convert(tmp_path / "second", write_h5(tmp_path / "b.h5", **values), sample="row")
    second = convert(output, tmp_path / "second", append=True, root=tmp_path)
    assert second.splits == first.splits | {"train": first.splits["train"] + 2}


def test_classes_are_kept_and_conflicting_classes_are_invalid(tmp_path):
    for name, classes in {"a": ["cat", "dog"], "b": ["ant", "cat"]}.items():
        for class_name in classes:
            (tmp_path / name / class_name).mkdir(parents=True)
            Image.new("L", (2, 2)).save(tmp_path / name / class_name / "0.png")
        convert(tmp_path / "sets" / name, tmp_path / name)
    manifest = convert(tmp_path / "out", tmp_path / "sets/a")
    assert list(get_value_types(manifest)["label"]["classes"]) == ["cat", "dog"]
    with pytest.raises(ShardmillError, match="'label' has classes"):
        convert(tmp_path / "both", tmp_path / "sets")


def test_dataset_beside_array_files_is_no_input(dataset, tmp_path):
    assert convert(tmp_path / "out", tmp_path, sample="row").features["x"].shape == (4,)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (["patiens"], "no feature 'patiens'.*'patient'"),
        ({"id": {"dtype": "uint8"}}, "stored as int64. Use a cast step"),
        ({"id": {"part": "stem"}}, "takes no 'part'"),
    ],
)
def test_invalid_features_are_usage_errors(tmp_path, features, message):
    path = write_records(tmp_path / "a", encode_visits(range(3)))
    with pytest.raises(ShardmillError, match=message):
        convert(tmp_path / "out", path, features=features)


def test_init_recipe_converts_a_dataset(dataset, tmp_path, capsys):
    init.main([str(dataset)])
    recipe = yaml.safe_load(capsys.readouterr().out) | {"output": tmp_path / "out"}
    assert convert(**recipe).splits == shardmill.open(dataset, "train").manifest.splits


@pytest.mark.parametrize(
    ("pattern", "compression"), [("tfx_*", "GZIP"), ("stylegan_*", "ZLIB"), ("object_*", "")]
)
def test_public_file_equals_protobuf(samples, tmp_path, pattern, compression):
    (path,) = samples.glob(f"tfrecord/{pattern}")
    convert(tmp_path / "out", path)
    payloads = tf.data.TFRecordDataset(str(path), compression).batch(1 << 20).get_single_element()
    for payload, sample in zip(payloads.numpy(), shardmill.open(tmp_path / "out"), strict=True):
        features = tf.train.Example.FromString(payload).features.feature
        for name, actual in sample.items():
            kind = features[name].WhichOneof("kind")
            expected = list(getattr(features[name], kind).value) if kind else []
            values = [actual] if isinstance(actual, bytes) else np.ravel(actual).tolist()
            assert values == expected or (not expected and repr(values) in ("[nan]", "[b'']"))


@pytest.mark.parametrize(
    ("pattern", "message"), [("tft_*", "but a SequenceExample"), ("nucleus_*", "not a tf.train")]
)
def test_other_messages_are_refused_with_the_cause(samples, tmp_path, pattern, message):
    with pytest.raises(ShardmillError, match=message):
        convert(tmp_path / "out", *samples.glob(f"tfrecord/{pattern}"))
