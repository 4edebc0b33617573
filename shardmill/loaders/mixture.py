"""`shardmill.interleave`: several datasets as one, in fixed proportions.

An epoch takes `counts[i]` samples of source `i`, evenly spaced. Of its first `p` positions, the
first source has `p * counts[0] // sum(counts)`, and the others divide the rest in the same way. So
a range of the mixture is a range of each source, and a resume can seek.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from numbers import Real
from typing import Any, Literal

import numpy as np

from shardmill.core.columns import Columns, concatenate_columns, rebatch_chunks
from shardmill.core.errors import UsageError
from shardmill.core.features import STRING, Field, take_samples
from shardmill.core.tuning import TUNING
from shardmill.loaders.base import SeekableLoader
from shardmill.loaders.rank_assignment import EpochRange, RankAssignment

_UNKNOWN_SAMPLE_BYTES = 8 << 10
"""Stands for the size of a string, or of a feature whose shape varies."""


def interleave(
    datasets: Sequence[SeekableLoader],
    weights: Sequence[float] | None = None,
    *,
    stopping_strategy: Literal["first_exhausted", "all_exhausted"] = "first_exhausted",
) -> "Mixture":
    """Mixes `datasets` so that each has its weight's share of the samples of any batch.

    By default the weights are the lengths. An epoch ends when the first dataset runs out or, with
    `all_exhausted`, when the last does; the others then start again, in a new order if shuffled.
    """
    is_list = isinstance(datasets, Sequence) and len(datasets) > 0
    if not (is_list and all(isinstance(dataset, SeekableLoader) for dataset in datasets)):
        raise UsageError(
            "interleave takes a list of results of shardmill.open or shardmill.interleave. "
            "A stream has no length, so convert it first."
        )
    weights = list(map(len, datasets) if weights is None else weights)
    is_valid = all(isinstance(weight, Real) and 0 <= float(weight) < math.inf for weight in weights)
    if len(weights) != len(datasets) or not is_valid or not any(weights):
        raise UsageError(
            f"weights is {weights}, and must be {len(datasets)} numbers, at least 0 and not all 0."
        )
    if stopping_strategy not in ("first_exhausted", "all_exhausted"):
        raise UsageError(
            f"stopping_strategy is {stopping_strategy!r}, not 'first_exhausted' or 'all_exhausted'."
        )
    pairs = [(d, Fraction(repr(float(w)))) for d, w in zip(datasets, weights, strict=True) if w]
    if empty := [dataset for dataset, _ in pairs if not len(dataset)]:
        raise UsageError(f"{empty[0]!r} has no record, so its weight must be 0.")
    select = min if stopping_strategy == "first_exhausted" else max
    scale = select(len(dataset) / weight for dataset, weight in pairs)
    return Mixture([d for d, _ in pairs], [math.ceil(scale * weight) for _, weight in pairs])


class Mixture(SeekableLoader):
    def __init__(self, sources: Sequence[SeekableLoader], counts: Sequence[int]) -> None:
        self.sources, self.counts = sources, counts
        first, *others = [
            {name: f"{f.dtype} of rank {len(f.shape)}" for name, f in source.features.items()}
            for source in sources
        ]
        for other in others:
            for name in (name for name in first | other if first.get(name) != other.get(name)):
                raise UsageError(
                    f"Cannot interleave: '{name}' is {first.get(name, 'missing')} in one dataset "
                    f"and {other.get(name, 'missing')} in another. Leave it out with features=."
                )
        fields: dict[str, list[Field]] = {n: [s.features[n] for s in sources] for n in first}
        self.features = {name: reduce(Field.merge_shapes, fields[name]) for name in fields}

    def __len__(self) -> int:
        return sum(self.counts)

    def describe_order(self) -> dict[str, Any]:
        description: dict[str, Any] = {"records": len(self), "counts": str(self.counts)}
        for index, source in enumerate(self.sources):
            description |= {f"dataset {index}: {k}": v for k, v in source.describe_order().items()}
        return description

    def read_ranges(
        self, assignment: RankAssignment, ranges: Sequence[EpochRange]
    ) -> Iterator[Columns]:
        sample_size = sum(
            _UNKNOWN_SAMPLE_BYTES if field.varies or field.dtype == STRING else field.nbytes
            for field in self.features.values()
        )
        chunk_size = TUNING.read_chunk_bytes // (sample_size + 1) + 1

        def list_chunks() -> Iterator[tuple[list[int], list[int]]]:
            """How many samples each source has before each chunk, and in it."""
            for item in ranges:
                for start in range(item.start, item.stop, chunk_size):
                    starts = self._count_samples_before(start)
                    stops = self._count_samples_before(min(start + chunk_size, item.stop))
                    yield starts, [j - i for i, j in zip(starts, stops, strict=True)]

        def read_source_chunks(index: int) -> Iterator[Columns]:
            sizes = filter(None, (sizes[index] for _, sizes in list_chunks()))
            return rebatch_chunks(self._read_source(index, assignment, ranges), 1, False, sizes)

        readers = list(map(read_source_chunks, range(len(self.sources))))
        for starts, sizes in list_chunks():
            parts = [next(reader) for reader, size in zip(readers, sizes, strict=True) if size]
            yield self._interleave_parts(parts, starts, sizes)

    def _count_samples_before(self, position: int) -> list[int]:
        total, result = len(self), []
        for count in self.counts:
            result.append(position * count // total)
            position, total = position - result[-1], total - count
        return result

    def _read_source(
        self, index: int, assignment: RankAssignment, ranges: Sequence[EpochRange]
    ) -> Iterator[Columns]:
        source = self.sources[index]
        cycle_count = math.ceil(self.counts[index] / len(source))
        for item in ranges:
            own = EpochRange(*(self._count_samples_before(position)[index] for position in item))
            for cycle in range(own.start // len(source), math.ceil(own.stop / len(source))):
                # Each source has another order in each cycle of each epoch.
                epoch = (assignment.epoch * cycle_count + cycle) * len(self.sources) + index
                if part := own.clip_to(cycle * len(source), len(source)):
                    for chunk in source.read_ranges(replace(assignment, epoch=epoch), [part]):
                        yield {
                            name: list(column) if self.features[name].varies else column
                            for name, column in chunk.items()
                        }

    def _interleave_parts(
        self, parts: list[Columns], starts: list[int], sizes: list[int]
    ) -> Columns:
        order, unfilled, offset = np.empty(sum(sizes), np.int64), np.arange(sum(sizes)), 0
        for index, (count, size) in enumerate(zip(self.counts, sizes, strict=True)):
            # The formula of `_count_samples_before`, relative to the chunk, so that int64 holds it.
            total, position = sum(self.counts[index:]), sum(starts[index:])
            before = (position * count % total + np.arange(len(unfilled) + 1) * count) // total
            is_own = np.diff(before) > 0
            order[unfilled[is_own]] = np.arange(offset, offset + size)
            unfilled, offset = unfilled[~is_own], offset + size
        columns = concatenate_columns(parts)
        return {name: take_samples(columns[name], order) for name in self.features}
