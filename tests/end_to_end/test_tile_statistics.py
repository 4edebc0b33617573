"""Statistics, normalisation and filters on padded and overlapping tiles, against numpy."""

import itertools

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that

import shardmill as sm
from shardmill import transforms
from tests.reference import convert, read_column, run_command, write_h5

pytestmark = pytest.mark.slow

FIELD = np.random.default_rng(0).normal(290, 1, (100, 100))
PADDED = {"tile": (64, 64), "edge": "pad"}
EXTENTS = [[64, 64], [64, 36], [36, 64], [36, 36]]


def list_tiles(values, tile, stride, edge, fill_value=0):
    def list_starts(size, length, step):
        for start in range(0, size, step):
            if start + length <= size or edge != "drop":
                yield start
            if start + length >= size:
                return

    tiles = []
    for corner in itertools.product(*map(list_starts, values.shape, tile, stride)):
        part = values[tuple(slice(c, c + size) for c, size in zip(corner, tile, strict=True))]
        widths = [(0, size - actual) for size, actual in zip(tile, part.shape, strict=False)]
        widths += [(0, 0)] * (values.ndim - len(tile))
        tiles.append(np.pad(part, widths, constant_values=fill_value) if edge == "pad" else part)
    return tiles


def list_index_tiles(shape, tile, stride, edge):
    """Returns tiles of flat source indices, with -1 for padding."""
    return list_tiles(np.arange(np.prod(shape)).reshape(shape), tile, stride, edge, -1)


def select_covered(values, index_tiles):
    indices = np.concatenate([np.ravel(tile) for tile in index_tiles])
    return values.ravel()[np.unique(indices[indices >= 0])]


def assert_statistics_equal(statistics, values, axis=None):
    np.testing.assert_array_equal(statistics.count, np.isfinite(values).sum(axis))
    np.testing.assert_allclose(statistics.mean, np.nanmean(values, axis), rtol=1e-11, atol=1e-12)
    np.testing.assert_allclose(statistics.std, np.nanstd(values, axis), rtol=1e-9, atol=1e-12)
    np.testing.assert_array_equal(statistics.min, np.nanmin(values, axis))
    np.testing.assert_array_equal(statistics.max, np.nanmax(values, axis))


def convert_array(tmp_path, values, normalize="x", **options):
    path = write_h5(tmp_path / "in" / "a.h5", x=values)
    convert(tmp_path / "out", path, normalize=normalize, compression="none", **options)
    return sm.open(tmp_path / "out", "train")


def test_padding_is_excluded_from_statistics_and_normalizes_to_zero(tmp_path):
    statistics = convert_array(tmp_path, FIELD, **PADDED).statistics["x"]
    assert_statistics_equal(statistics, FIELD)
    assert statistics.non_finite == 0
    expected = list_tiles((FIELD - FIELD.mean()) / FIELD.std(), (64, 64), (64, 64), "pad")
    np.testing.assert_allclose(read_column(tmp_path / "out", "x"), expected, rtol=1e-6)
    assert read_column(tmp_path / "out", "tile_extent").tolist() == EXTENTS
    assert run_command("verify", tmp_path / "out", "--all").returncode == 0


def test_append_and_given_statistics_normalize_padding_to_zero(tmp_path):
    options = {**PADDED, "normalize": "x", "steps": [sm.Transpose("x", (1, 0))]}
    inputs, other = str(tmp_path / "in" / "*.h5"), FIELD[:70, :10] + 1
    write_h5(tmp_path / "in" / "a.h5", x=FIELD)
    convert(tmp_path / "out", inputs, **options)
    path = write_h5(tmp_path / "in" / "b.h5", x=other)
    convert(tmp_path / "out", inputs, append=True, **options)
    convert(tmp_path / "given", path, statistics=tmp_path / "out", **options)
    tiles = list_tiles((other - FIELD.mean()) / FIELD.std(), (64, 64), (64, 64), "pad")
    expected = np.transpose(tiles, (0, 2, 1))
    np.testing.assert_allclose(read_column(tmp_path / "out", "x")[4:], expected, rtol=1e-6)
    np.testing.assert_allclose(read_column(tmp_path / "given", "x"), expected, rtol=1e-6)
    assert read_column(tmp_path / "given", "tile_extent").tolist() == [[64, 10], [6, 10]]


def test_verify_preflight_and_stream_track_padding_through_steps(tmp_path):
    path = write_h5(tmp_path / "a.h5", x=FIELD)
    steps = [sm.InRange("x", (280, 300)), sm.Transpose("x", (1, 0))]
    options = {**PADDED, "normalize": "x", "steps": steps}
    convert(tmp_path / "out", path, **options)
    assert run_command("verify", tmp_path / "out", "--all").returncode == 0
    stream = sm.stream(sm.Recipe(input=path, statistics=tmp_path / "out", **options))
    np.testing.assert_array_equal(next(stream.batches(4))["x"], read_column(tmp_path / "out", "x"))
    flags = "--tile 64,64 --stride 32 --edge pad --normalize x --min_nonzero x=1 --preflight"
    result = run_command("convert", "--input", path, "--output", tmp_path / "new", *flags.split())
    assert result.returncode == 0
    assert "tile_extent" in result.stdout
    assert "non-zero" not in result.stdout


def test_extent_feature_does_not_replace_an_array_of_that_name(tmp_path):
    path = write_h5(tmp_path / "a.h5", tile_extent=np.arange(5))
    convert(tmp_path / "out", path, tile=3, edge="pad")
    assert read_column(tmp_path / "out", "tile_extent").tolist() == [[0, 1, 2], [3, 4, 0]]
    assert read_column(tmp_path / "out", "tile_extent_").tolist() == [[3], [2]]


def test_filters_ignore_padding(tmp_path):
    values = FIELD.copy()
    values[70, 0], values[0, 64:] = 500, 0
    path = write_h5(tmp_path / "a.h5", x=values, unfiltered=values)
    steps = [sm.Cast("unfiltered", "float32"), sm.MinNonzero("x", 1), sm.InRange("x", (280, 300))]
    manifest = convert(tmp_path / "out", path, steps=steps, **PADDED)
    assert read_column(tmp_path / "out", "tile_extent").tolist() == [[64, 64], [36, 36]]
    assert manifest.filtered == {"x under 100% non-zero": 1, "x outside 280 to 300": 1}


@pytest.mark.parametrize(
    "function",
    [np.log1p, np.flipud, lambda x: x[::2, 30:] + 1, lambda x: np.stack([x, -x])],
    ids=["elementwise", "flip", "crop", "stack"],
)
def test_padding_is_located_after_a_python_function(tmp_path, function):
    steps = [sm.Map(lambda sample: {"y": function(sample["x"])})]
    dataset = convert_array(tmp_path, FIELD, "y", steps=steps, stride=32, **PADDED)
    tiles = np.array([function(t) for t in list_tiles(FIELD, (64, 64), (32, 32), "pad", np.nan)])
    assert_statistics_equal(dataset.statistics["y"], tiles)
    expected = np.nan_to_num((tiles - np.nanmean(tiles)) / np.nanstd(tiles))
    np.testing.assert_allclose(read_column(tmp_path / "out", "y"), expected, rtol=1e-6, atol=1e-9)


def test_padding_is_located_after_flat_map_and_map_batch(tmp_path):
    steps = [
        sm.FlatMap(lambda sample: [{"x": sample["x"]}, {"x": sample["x"][::-1]}]),
        sm.MapBatch(lambda batch: {"x": batch["x"] + 1}),
    ]
    dataset = convert_array(
        tmp_path, np.array([5.0, 5, 7, 7, 5, 5]), tile=4, edge="pad", steps=steps
    )
    assert_statistics_equal(dataset.statistics["x"], np.repeat([6.0, 6, 8], 4))
    assert (read_column(tmp_path / "out", "x")[2:] == 0).tolist() == [[0, 0, 1, 1], [1, 1, 0, 0]]


@pytest.mark.parametrize(("normalize", "axis"), [("x:all", 0), ("x:0", (0, 2))])
def test_statistics_along_an_overlapping_axis_are_by_sample(tmp_path, normalize, axis):
    dataset = convert_array(tmp_path, FIELD, normalize, stride=32, **PADDED)
    tiles = np.array(list_tiles(FIELD, (64, 64), (32, 32), "pad", np.nan))
    assert_statistics_equal(dataset.statistics["x"], tiles, axis)
    assert not dataset.statistics["x"].non_finite.any()


def test_channel_statistics_count_each_element_once_after_indexing_steps(tmp_path):
    values = np.random.default_rng(1).integers(1, 255, (21, 17, 4), np.uint8)
    steps = [
        sm.Slice("x", "..., :3"),
        sm.Transpose("x", (2, 0, 1)),
        sm.Reshape("x", (3, -1)),
        sm.Cast("x", "float32"),
        sm.Rename("x", "y"),
        sm.Filter(lambda sample: True),
    ]
    dataset = convert_array(tmp_path, values, "y:0", tile=(8, 8), stride=3, edge="pad", steps=steps)
    assert_statistics_equal(dataset.statistics["y"], values[..., :3].astype(float), (0, 1))


@pytest.mark.parametrize("seed", range(24))
def test_each_covered_element_counts_once(tmp_path, seed):
    random = np.random.default_rng(seed)
    rank = int(random.integers(1, 4))
    shape = (*random.integers(6, [60, 18, 10][rank - 1], rank), *[2] * random.integers(2))
    tile, stride = random.integers(2, 7, rank).tolist(), random.integers(1, 5, rank).tolist()
    edge = ["drop", "pad", "keep"][seed % 3]
    text, index = [
        (":", np.s_[:]),
        ("::2", np.s_[::2]),
        ("-1:", np.s_[-1:]),
        ("..., 0", np.s_[..., 0]),
    ][random.integers(4)]
    values = random.uniform(1, 2, shape)
    values[random.random(shape) < 0.5 / np.prod(tile)] = 9
    values[tuple(map(slice, tile))] = values[tuple(map(slice, tile))].clip(1, 2)
    steps = [sm.InRange("x", (1, 2)), sm.Slice("x", text)]
    dataset = convert_array(tmp_path, values, tile=tile, stride=stride, edge=edge, steps=steps)
    index_tiles = list_index_tiles(shape, tile, stride, edge)
    kept = [np.asarray(t[index]) for t in index_tiles if select_covered(values, [t]).max() <= 2]
    covered = select_covered(values, kept)
    assert_statistics_equal(dataset.statistics["x"], covered)
    assert len(dataset) == len(kept)
    normalized = (values - covered.mean()) / (covered.std() or 1)
    records = [sample for batch in dataset.batches(1000) for sample in batch["x"]]
    expected = [np.where(t >= 0, normalized.ravel()[t], 0) for t in kept]
    np.testing.assert_allclose(np.concatenate(records, None), np.concatenate(expected, None), 1e-8)


@pytest.mark.parametrize("step", [sm.Map, sm.MapBatch])
@pytest.mark.parametrize("has_outlier", [False, True])
def test_statistics_are_by_sample_only_if_a_function_changes_a_value(tmp_path, step, has_outlier):
    arrays = FIELD[:3, :21].copy()
    arrays[1, 9] = 400 if has_outlier else 290
    for index, values in enumerate(arrays):
        write_h5(tmp_path / f"{index}.h5", x=values)
    steps = [step(lambda sample: {"x": sample["x"].clip(0, 300), "y": sample["x"][..., 0]})]
    options = {"tile": 8, "stride": 2, "edge": "pad", "normalize": "x", "steps": steps}
    convert(tmp_path / "out", str(tmp_path / "*.h5"), **options)
    tiles = np.array([list_tiles(values, [8], [2], "pad", np.nan) for values in arrays])
    expected = tiles.clip(0, 300) if has_outlier else arrays
    assert_statistics_equal(sm.open(tmp_path / "out").statistics["x"], expected)


def test_tiles_of_a_rejected_shape_cover_nothing(tmp_path):
    options = {"tile": 4, "stride": 2, "edge": "keep", "fixed_shapes": True, "max_invalid": 1}
    dataset = convert_array(tmp_path, FIELD[0, :11], **options)
    assert_statistics_equal(dataset.statistics["x"], FIELD[0, :10])


@pytest.mark.parametrize("split", [{"group_by": "sample"}, {"split_by": "order"}])
def test_coverage_is_exact_across_tasks_and_worker_counts(tmp_path, split):
    # 9,216 tiles of 18 kB make three scan tasks. The filter keeps about one tile in 300.
    values = np.random.default_rng(2).random((333, 333))
    values[::3, ::3] = np.where(values[::3, ::3] < 1 / 300, -1, values[::3, ::3])
    indices = np.arange(values.size, dtype=np.int32).reshape(values.shape)
    path = write_h5(tmp_path / "a.h5", x=values, marker=values.astype("f2"), index=indices)
    options = {
        "tile": (48, 48),
        "stride": 3,
        "steps": [sm.Slice("marker", "0, 0"), sm.InRange("marker", (-1, -1))],
        "split": {"train": 0.7, "test": 0.3},
        "normalize": "x",
    }
    statistics = []
    for workers in (1, 2):
        output = tmp_path / f"out{workers}"
        convert(output, path, workers=workers, **options, **split)
        statistics.append(sm.open(output, "train").statistics["x"])
    assert_statistics_equal(
        statistics[0], select_covered(values, read_column(output, "index", "train"))
    )
    assert statistics[0] == statistics[1]


def test_public_transforms_exclude_padding_and_count_each_element_once(tmp_path):
    values = np.random.default_rng(3).normal(290, 1, (201, 150))
    values[[5, 90, 199], [70, 3, 140]] = 0
    layout = {"tile": (32, 32), "stride": (4, 4), "edge": "pad"}
    kept = [
        tile.T
        for tile in list_index_tiles(values.shape, *layout.values())
        if select_covered(values, [tile]).all()
    ]
    covered = select_covered(values, kept)
    padding_count = int((np.array(kept) < 0).sum())
    path = write_h5(tmp_path / "a.h5", x=values)

    def check_statistics(results):
        assert_statistics_equal(results[0]["x"], covered)

    def check_zero_count(counts):
        assert sum(counts) == padding_count > 0

    with beam.Pipeline("FnApiRunner") as pipeline:
        batches = (
            pipeline
            | transforms.ReadSamples(str(path), **layout)
            | transforms.ApplySteps(sm.Transpose("x", (1, 0)), sm.InRange("x", (280, 300)))
            | beam.FlatMap(lambda batch: [batch.take(np.s_[::2]), batch.take(np.s_[1::2])])
        )
        statistics = batches | transforms.ComputeStatistics("x")
        normalized = batches | transforms.Normalize("x", statistics)
        assert_that(statistics, check_statistics)
        zero_counts = normalized | beam.Map(lambda batch: int((batch.arrays["x"] == 0).sum()))
        assert_that(zero_counts, check_zero_count, label="zeros")
