"""The interface through which the framework adapters read a dataset or a stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from shardmill.core.columns import Columns, pad_columns, rebatch_chunks
from shardmill.core.features import Field
from shardmill.core.parallel import map_in_order
from shardmill.loaders.rank_assignment import BatchPlan, RankAssignment

Names = str | Sequence["Names"]
"""A feature name, or nested tuples of feature names."""
Transform = Callable[[dict[str, Any]], Any]


class ChunkSource(ABC):
    """If it is `Sized`, the length of an epoch is known in advance."""

    features: Mapping[str, Field]

    @abstractmethod
    def read_chunks(self, assignment: RankAssignment) -> Iterator[Columns]:
        """Yields one pass over `assignment` as non-empty chunks, whose arrays the caller owns."""

    @abstractmethod
    def count_total(self, assignment: RankAssignment) -> int | None:
        """The number of samples of all ranks, or None if it depends on filters that run later."""

    @abstractmethod
    def describe_order(self) -> dict[str, Any]:
        """JSON values that must be equal for a loader state to apply. Raises if there is no state."""

    def plan_batches(self, assignment: RankAssignment) -> BatchPlan | None:
        total = self.count_total(assignment)
        return None if total is None else assignment.plan_batches(total)

    def read_batches(self, assignment: RankAssignment, pad: bool) -> Iterator[Columns]:
        sizes = plan.iterate_sizes() if (plan := self.plan_batches(assignment)) else ()
        chunks = self.read_chunks(assignment)
        batches = rebatch_chunks(chunks, assignment.batch_size, assignment.drop_last, sizes)
        return (pad_columns(batch, self.features) for batch in batches) if pad else batches


def transform_items(
    items: Iterator[Any], transform: Transform | None, assignment: RankAssignment
) -> Iterator[Any]:
    return map_in_order(transform, items, assignment.get_thread_count()) if transform else items


def select_features(sample: Mapping[str, Any], names: Names) -> Any:
    if isinstance(names, str):
        return sample[names]
    return tuple(select_features(sample, name) for name in names)
