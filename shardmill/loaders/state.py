"""A loader's state: the ranges of an epoch's order that no rank has delivered yet.

All ranks take their steps together, so each can compute the progress of the others. The ranges do
not depend on who reads them, and a resumed pass divides them as a new pass divides the epoch.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any, Literal

import pydantic
from pydantic import NonNegativeInt

from shardmill.core.errors import UsageError
from shardmill.loaders.chunk_source import ChunkSource
from shardmill.loaders.rank_assignment import EpochRange, RankAssignment, slice_ranges

_VERSION_KEY = "shardmill_state"


class _State(pydantic.BaseModel, defer_build=True):
    shardmill_state: Literal[1]
    order: dict[str, Any]
    epoch: NonNegativeInt
    pass_index: NonNegativeInt
    worker_index: NonNegativeInt
    worker_count: NonNegativeInt
    """The state covers the `DataLoader` workers with `worker_index`, on all ranks."""
    remaining: list[EpochRange]


class PassProgress:
    """Computes the state of a pass at any step, without reading."""

    def __init__(self, source: ChunkSource, assignment: RankAssignment) -> None:
        self._assignment, self._order = assignment, _describe_order(source, assignment)
        if assignment.has_random_pass and assignment.world_size > 1:
            raise UsageError(
                "With shuffle=True each rank has an order of its own, so the ranks have no common "
                "state. Give a seed, such as shuffle=0."
            )
        total, self._shares = source.count_total(assignment) or 0, []
        for rank in range(assignment.world_size):
            plan = replace(assignment, rank=rank).plan_batches(total)
            self._shares.append((plan, assignment.list_ranges(plan, plan.start, plan.limit)))

    def create_state(self, step: int) -> dict[str, Any]:
        """The state when each rank has delivered `step` batches."""
        names = "epoch", "pass_index", "worker_index", "worker_count"
        remaining = [
            list(item)
            for plan, ranges in self._shares
            for item in slice_ranges(ranges, plan.count_samples(step), plan.limit)
        ]
        fields = {name: getattr(self._assignment, name) for name in names}
        return {_VERSION_KEY: 1, "order": dict(self._order), **fields, "remaining": remaining}


def _describe_order(source: ChunkSource, assignment: RankAssignment) -> dict[str, Any]:
    # As text, because True equals 1.
    shuffle = str(assignment.has_random_pass or assignment.seed)
    return {**source.describe_order(), "shuffle": shuffle}


def resume_assignment(
    source: ChunkSource, assignment: RankAssignment, state: object, *, in_worker: bool = False
) -> RankAssignment:
    """`assignment` for the rest of the pass that `state` describes.

    `state` may contain the states of all workers, as that of a `StatefulDataLoader` does. Only
    `in_worker` may it be that of one worker, which must be the worker of `assignment`.
    """
    expected = _describe_order(source, assignment)
    states = sorted(map(_parse_state, _find_states(state)), key=lambda item: item.worker_index)
    if not states:
        raise UsageError("The state is not the result of a shardmill loader's state_dict().")
    first = states[0]
    if differences := [
        f"{key} is {first.order.get(key)} in the state and {value} here"
        for key, value in expected.items()
        if first.order.get(key) != value
    ]:
        raise UsageError(f"The state is of another dataset or order: {'; '.join(differences)}.")
    if in_worker:
        workers = [(assignment.worker_index, assignment.worker_count)]
    else:
        workers = [(index, len(states)) for index in range(len(states))]
    if [(item.worker_index, item.worker_count) for item in states] != workers:
        raise UsageError(
            f"The state was saved with {first.worker_count} DataLoader workers. To resume with "
            "another number, give the StatefulDataLoader's whole state to load_state_dict() of "
            "the dataset that .torch() returned."
        )
    remaining = tuple(item for worker_state in states for item in worker_state.remaining)
    is_one_pass = len({(item.epoch, item.pass_index) for item in states}) == 1
    if not (is_one_pass and _are_valid_ranges(remaining, expected["records"])):
        raise UsageError("The state is damaged: its ranges are not those of one epoch.")
    resumed = replace(assignment, epoch=first.epoch, pass_index=first.pass_index)
    return replace(resumed, remaining=remaining, resumes_one_worker=in_worker)


def _find_states(value: object) -> Iterator[Mapping[str, Any]]:
    if isinstance(value, Mapping) and _VERSION_KEY in value:
        yield value
    elif isinstance(value, Mapping):
        if value.get("_steps_since_snapshot"):
            raise UsageError(
                "The StatefulDataLoader saved this state between two snapshots, so only its own "
                "load_state_dict() can resume it. Use snapshot_every_n_steps=1."
            )
        for item in value.values():
            yield from _find_states(item)


def _parse_state(content: Mapping[str, Any]) -> _State:
    try:
        return _State.model_validate(content)
    except pydantic.ValidationError as error:
        details = error.errors()[0]
        problem = f"{'.'.join(map(str, details['loc']))}: {details['msg']}"
        raise UsageError(f"The state is damaged, or of another format ({problem}).") from None


def _are_valid_ranges(ranges: Sequence[EpochRange], total: int) -> bool:
    return all(
        0 <= item.segment_start <= item.start < item.stop <= item.segment_stop <= total
        for item in ranges
    ) and all(left.stop <= right.start for left, right in pairwise(sorted(ranges)))
