import contextlib
import pickle

import apache_beam as beam
import h5py
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import shardmill as sm
from shardmill import transforms
from shardmill.core.statistics import MomentsAccumulator
from tests.reference import read_column, read_payloads, write_numbered_rows

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("suffix", ["", ".gz", ".bz2"])
def test_beam_reads_write_to_tfrecord_output(tmp_path, suffix):
    records = [bytes([n % 256]) * n for n in range(3000)]
    with beam.Pipeline("FnApiRunner") as pipeline:
        sink = transforms.WriteToTFRecord(
            str(tmp_path / "a"), file_name_suffix=suffix, num_shards=2
        )
        _ = pipeline | beam.Create([records]) | beam.FlatMap(list) | sink
    if suffix != ".bz2":
        assert sorted(r for path in tmp_path.iterdir() for r in read_payloads(path)) == sorted(
            records
        )
    with beam.Pipeline("FnApiRunner") as pipeline:
        read = pipeline | beam.io.ReadFromTFRecord(str(tmp_path / "a-*")) | beam.Map(len)
        assert_that(read | beam.combiners.ToSet(), equal_to([set(range(3000))]))


def test_invalid_sample_fails_pipeline_without_with_rejections(tmp_path):
    inputs = write_numbered_rows(tmp_path, 2, 2, 2)
    (tmp_path / "run1.h5").write_bytes(b"")
    with (
        pytest.raises(Exception, match=r"run1.h5: .*with_rejections"),
        beam.Pipeline("FnApiRunner") as pipeline,
    ):
        _ = pipeline | transforms.ReadSamples(inputs, sample="row")
    with beam.Pipeline("FnApiRunner") as pipeline:
        kept, rejected = pipeline | transforms.ReadSamples(inputs, sample="row").with_rejections()
        assert_that(
            kept | beam.FlatMap(lambda batch: batch.arrays["id"].tolist()), equal_to([0, 1, 4, 5])
        )
        assert_that(
            rejected | beam.Map(lambda rejection: str(rejection.keys[0])),
            equal_to(["run1.h5"]),
            label="bad",
        )


def test_statistics_fn_supports_pickling_and_empty_accumulators():
    combiner = pickle.loads(pickle.dumps(transforms.StatisticsFn()))
    accumulators = [combiner.create_accumulator()]
    for values in ([1.0], [3.0, 5.0]):
        accumulator = MomentsAccumulator((), True)
        accumulator.add_column(np.array(values))
        accumulators.append(
            combiner.add_input(combiner.create_accumulator(), accumulator.get_moments())
        )
    result = combiner.extract_output(combiner.merge_accumulators(accumulators))
    assert (result.count, result.mean, result.max) == (3, 3, 5)


def test_convert_runs_in_custom_pipeline(tmp_path):
    recipe = sm.Recipe(
        input=write_numbered_rows(tmp_path, 5), output=tmp_path / "out", sample="row"
    )
    with beam.Pipeline("FnApiRunner") as pipeline:
        assert_that(
            pipeline | transforms.Convert(recipe) | beam.Map(lambda manifest: manifest.written),
            equal_to([5]),
        )
    assert read_column(tmp_path / "out", "id").tolist() == list(range(5))


@pytest.mark.parametrize(
    ("other", "varying", "message"),
    [
        (np.zeros((2, 3), "u4"), "data", "is u?int32, but u?int32"),
        (np.zeros((3, 2), "i4"), (), "name it as `varying`"),
        (np.zeros((3, 2), "i4"), "data", None),
    ],
)
def test_encode_examples_rejects_ambiguous_schemas(tmp_path, other, varying, message):
    np.save(tmp_path / "a.npy", np.zeros((2, 3), "i4"))
    np.save(tmp_path / "b.npy", other)
    outcome = pytest.raises(Exception, match=message) if message else contextlib.nullcontext()
    with outcome, beam.Pipeline("FnApiRunner") as pipeline:
        batches = pipeline | transforms.ReadSamples(str(tmp_path / "*.npy"), sample="file")
        records = batches | transforms.EncodeExamples(varying=varying)
        assert_that(
            records | beam.Map(lambda record: b"data/shape" in record), equal_to([True] * 2)
        )


@pytest.mark.parametrize(
    "create_transform",
    [
        lambda: transforms.ReadSamples("*.h5", sample="rows"),
        lambda: transforms.ComputeStatistics({"x": "zsore"}),
        lambda: transforms.EncodeExamples({"x": "floats"}),
        lambda: transforms.WriteToTFRecord("a", compression_level=99),
        lambda: transforms.Convert("no-such-recipe.yaml"),
    ],
)
def test_invalid_argument_raises_usage_error(create_transform):
    with pytest.raises(sm.UsageError):
        create_transform()


def test_empty_batch_passes_through_all_transforms(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        ragged = file.create_dataset("x", (3,), h5py.vlen_dtype("f4"))
        ragged[0], ragged[1], ragged[2] = [1], [2, 3], [4, 5, 6]
    steps = sm.Finite("x"), sm.Cast("x", "float16"), sm.Map(lambda sample: sample)
    with beam.Pipeline("FnApiRunner") as pipeline:
        read = pipeline | transforms.ReadSamples(str(tmp_path / "a.h5"), sample="row")
        batches = read | beam.FlatMap(lambda batch: [batch.take(slice(0)), batch])
        statistics = batches | transforms.ComputeStatistics("x")
        assert_that(statistics | beam.Map(lambda by_name: by_name["x"].mean), equal_to([3.5]))
        for name, transform in {
            "steps": transforms.ApplySteps(*steps),
            "normalize": transforms.Normalize("x", statistics),
            "encode": beam.Map(lambda batch: batch),
        }.items():
            records = batches | name >> (transform | transforms.EncodeExamples(varying="x"))
            count = records | f"count {name}" >> beam.combiners.Count.Globally()
            assert_that(count, equal_to([3]), label=f"check {name}")


@pytest.mark.parametrize("row_count", [7, 4000])
@pytest.mark.parametrize(
    ("options", "file_count"),
    [({}, 1), ({"file_name_suffix": ".gz"}, 1), ({"num_shards": 3}, 3)],
)
def test_batched_write_equals_the_encoded_elements(tmp_path, row_count, options, file_count):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.arange(row_count * 16.0).reshape(row_count, 16)
    with beam.Pipeline("FnApiRunner") as pipeline:
        batches = pipeline | transforms.ReadSamples(str(tmp_path / "a.h5"), sample="row")
        records = batches | transforms.EncodeExamples()
        _ = records | "Ours" >> transforms.WriteToTFRecord(str(tmp_path / "ours"), **options)
        _ = records | "Beam" >> beam.io.WriteToTFRecord(str(tmp_path / "beam"), num_shards=1)
    paths, (expected_path,) = list(tmp_path.glob("ours*")), tmp_path.glob("beam*")
    actual = sorted(payload for path in paths for payload in read_payloads(path))
    assert (len(paths), len(actual)) == (file_count, row_count)
    assert actual == sorted(read_payloads(expected_path))
