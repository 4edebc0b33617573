"""What `batches` returns: an iterator over epochs whose position can be saved and restored."""

from collections.abc import Generator, Iterator, Mapping
from dataclasses import replace
from typing import Any

from shardmill.core.errors import ShardmillError, UsageError
from shardmill.loaders.chunk_source import ChunkSource, Transform, transform_items
from shardmill.loaders.rank_assignment import RankAssignment, validate_integer
from shardmill.loaders.state import PassProgress, resume_assignment


class BatchIterator(Iterator[Any]):
    def __init__(
        self,
        source: ChunkSource,
        assignment: RankAssignment,
        pad: bool,
        repeat: int | None,
        transform: Transform | None,
    ) -> None:
        self._source, self._pad, self._transform = source, pad, transform
        self._first_epoch, self._first_pass = assignment.epoch, assignment
        self._stop_epoch = None if repeat is None else assignment.epoch + repeat
        self._batches: Generator[Any] | None = None
        self._step = 0

    def __next__(self) -> Any:
        if self._batches is None:
            # It must not refer to `self`: a cycle would keep its threads until a garbage collection.
            options = self._stop_epoch, self._pad, self._transform
            self._batches = _read_epochs(self._source, self._first_pass, *options)
        batch = next(self._batches)
        self._step += 1
        return batch

    def close(self) -> None:
        """Stops the reader threads."""
        if self._batches:
            self._batches.close()

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The position after the batches so far or, with no reading, after `step` batches."""
        step, assignment = self._step if step is None else step, self._first_pass
        validate_integer("step", step, 0)
        plan = self._source.plan_batches(assignment)
        if plan and step > plan.batch_count:
            step, assignment = step - plan.batch_count, _advance_epoch(assignment, 1)
            plan = self._source.plan_batches(assignment) or plan
            epoch_count, last_step = divmod(step - 1, max(plan.batch_count, 1))
            step, assignment = last_step + 1, _advance_epoch(assignment, epoch_count)
        return PassProgress(self._source, assignment).create_state(int(step))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continues in the epoch of `state`, which any world size and batch size may have saved."""
        if self._batches:
            raise UsageError("Call load_state_dict() before the first batch.")
        resumed = resume_assignment(self._source, self._first_pass, state)
        if resumed.epoch < self._first_epoch:
            raise UsageError(
                f"The state is of epoch {resumed.epoch}, before epoch={self._first_epoch}."
            )
        self._first_pass = resumed
        if self._stop_epoch is not None:
            self._stop_epoch = max(self._stop_epoch, resumed.epoch + 1)


def _advance_epoch(assignment: RankAssignment, count: int) -> RankAssignment:
    return replace(assignment, epoch=assignment.epoch + count, remaining=None)


def _read_epochs(
    source: ChunkSource,
    assignment: RankAssignment,
    stop_epoch: int | None,
    pad: bool,
    transform: Transform | None,
) -> Generator[Any]:
    while assignment.epoch != stop_epoch:
        is_empty = assignment.remaining is None
        for batch in transform_items(source.read_batches(assignment, pad), transform, assignment):
            is_empty = False
            yield batch
        if is_empty and stop_epoch is None:
            raise ShardmillError("An epoch gave this rank no batch, so it cannot repeat.")
        assignment = _advance_epoch(assignment, 1)
