"""The combiner for statistics, and normalisation for pipelines of your own."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from typing import Any

import apache_beam as beam
import numpy as np
from apache_beam.pvalue import AsDict, AsSingleton, TaggedOutput

from shardmill.core.batch import Batch
from shardmill.core.errors import UsageError
from shardmill.core.features import Column, Field, take_samples
from shardmill.core.masks import get_tilings, select_feature
from shardmill.core.statistics import Moments, Statistics
from shardmill.engine.scan.measuring import (
    Coverage,
    FeatureAccumulator,
    can_deduplicate,
    list_preceding_tiles,
)
from shardmill.recipe.loading import coerce_recipe
from shardmill.steps.base import Outcome, require_features, run_steps
from shardmill.steps.normalization import Normalization, build_scaling_steps
from shardmill.transforms.samples import RejectingTransform, drop_empty_batches


class StatisticsFn(beam.CombineFn):
    """Merges `Moments` into `Statistics`, with the same bits in whatever order they arrive."""

    def create_accumulator(self) -> Moments | None:
        return None

    def add_input(self, accumulator: Moments | None, element: Moments | None) -> Moments | None:
        if accumulator and element:
            return accumulator.merge_with(element)
        return accumulator or element

    def merge_accumulators(self, accumulators: Iterable[Moments | None]) -> Moments | None:
        return reduce(self.add_input, accumulators, None)

    def extract_output(self, accumulator: Moments | None) -> Statistics | None:
        return accumulator.compute_statistics() if accumulator else None


Normalizations = Mapping[str, Normalization]


def _parse_normalizations(normalize: Any) -> Normalizations:
    return coerce_recipe({"normalize": normalize}).normalize


def _infer_fields(batch: Batch, normalize: Normalizations) -> dict[str, Field]:
    require_features(normalize, batch.arrays, "normalize")
    fields = {name: Field.from_column(batch.arrays[name]) for name in normalize}
    for name, field in fields.items():
        normalize[name].validate_field(name, field)
    return fields


class ComputeStatistics(beam.PTransform):
    """Takes `Batch`es and outputs one dict of `Statistics` by feature, identical on any runner.

    `normalize` is written as in a recipe, such as `"image:2"` or `{"x": "minmax"}`.

    Padding is excluded, and an element that several tiles share counts once. For that, batches of
    overlapping tiles are materialised until the indices of all tiles are known.
    """

    def __init__(self, normalize: Any) -> None:
        super().__init__()
        self._normalize = _parse_normalizations(normalize)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        measurer = beam.FlatMap(_measure_or_defer, self._normalize)
        measurer = measurer.with_outputs("tiles", "tile_indices", main="moments")
        measured = drop_empty_batches(batches) | "Measure" >> measurer
        tile_indices = (
            measured.tile_indices
            | "KeyByArray" >> beam.Map(tuple).with_output_types(tuple[str, Any])
            | "GroupByArray" >> beam.GroupByKey()
            | "SortIndices" >> beam.MapTuple(lambda key, parts: (key, np.sort(np.concat([*parts]))))
        )
        tile_measurer = beam.Map(_measure_tiles, self._normalize, AsDict(tile_indices))
        moments = measured.moments, measured.tiles | "MeasureTiles" >> tile_measurer
        statistics = moments | beam.Flatten() | beam.CombinePerKey(StatisticsFn())
        return statistics | beam.combiners.ToDict()


def _measure_or_defer(batch: Batch, normalize: Normalizations) -> Iterator[Any]:
    for name, field in _infer_fields(batch, normalize).items():
        tiling = get_tilings(batch).get(name)
        if tiling and can_deduplicate(tiling, normalize[name].get_kept_axes(len(field.shape))):
            yield TaggedOutput("tiles", select_feature(batch, name))
            yield TaggedOutput("tile_indices", (_get_array_key(name, batch), batch.keys.row))
        else:
            yield _compute_moments(name, batch, normalize)


def _get_array_key(name: str, batch: Batch) -> str:
    """Identifies the source array of a batch of tiles, together with its tiling."""
    file, path = batch.keys.locations[0]
    return ascii((file.path, path, name, get_tilings(batch)[name]))


def _measure_tiles(
    batch: Batch, normalize: Normalizations, tile_indices: Mapping[str, Any]
) -> tuple[str, Any]:
    (name,) = batch.arrays
    tiling, batch_indices = get_tilings(batch)[name], batch.keys.row
    kept_indices = tile_indices[_get_array_key(name, batch)]
    # Tiles of other batches may lie between this batch's, if the user has partitioned them.
    tiles = range(int(batch_indices.min()), int(batch_indices.max()) + 1)
    preceding = list_preceding_tiles(tiling.geometry, tiles)
    coverage = Coverage(tiling, tiles)
    coverage.add_tiles(preceding[kept_indices[kept_indices.searchsorted(preceding)] == preceding])
    start, stop = kept_indices.searchsorted([tiles.start, tiles.stop])
    interleaved = kept_indices[start:stop]
    rows = interleaved.searchsorted(batch_indices)
    duplicates = take_samples(coverage.find_duplicates(interleaved), rows)
    return _compute_moments(name, batch, normalize, duplicates)


def _compute_moments(
    name: str, batch: Batch, normalize: Normalizations, duplicates: Column | None = None
) -> tuple[str, Any]:
    rank = len(Field.from_column(batch.arrays[name]).shape)
    accumulator = FeatureAccumulator(name, normalize[name].create_accumulator(rank))
    accumulator.add_batch(batch, duplicates)
    return name, accumulator.get_moments()


class Normalize(RejectingTransform):
    """Normalises `Batch`es with the output of `ComputeStatistics`, or a dataset's `statistics`."""

    def __init__(
        self, normalize: Any, statistics: beam.PCollection | Mapping[str, Statistics]
    ) -> None:
        super().__init__()
        self._normalize, self._statistics = _parse_normalizations(normalize), statistics

    def expand(self, batches: beam.PCollection) -> Any:
        statistics = self._statistics
        if isinstance(statistics, beam.PCollection):
            statistics = AsSingleton(statistics)
        batches = drop_empty_batches(batches)
        return self.route_outcomes(batches, _normalize_batch, self._normalize, statistics)


def _normalize_batch(
    batch: Batch, normalize: Normalizations, statistics: Mapping[str, Statistics]
) -> Iterator[Outcome]:
    if missing := normalize.keys() - statistics.keys():
        raise UsageError(f"There are no statistics for '{min(missing)}'.")
    steps = build_scaling_steps(normalize, _infer_fields(batch, normalize), statistics)
    return run_steps(steps, batch)
