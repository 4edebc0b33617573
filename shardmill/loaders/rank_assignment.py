"""How the samples of a pass are divided among ranks and their workers."""

import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import chain, pairwise, repeat
from typing import NamedTuple

import numpy as np

from shardmill.core.errors import UsageError
from shardmill.core.features import Indices
from shardmill.core.parallel import count_usable_cores
from shardmill.core.tuning import TUNING


class EpochRange(NamedTuple):
    """The positions from `start` up to `stop` in the order of an epoch.

    The segment is the share of the consumer that began the pass with them. A shuffle permutes each
    segment on its own, so whoever resumes the range needs the segment to repeat its order.
    """

    segment_start: int
    segment_stop: int
    start: int
    stop: int

    def clip_to(self, offset: int, length: int) -> "EpochRange | None":
        """The part among the `length` positions from `offset`, relative to `offset`."""
        part = EpochRange(*(min(max(position - offset, 0), length) for position in self))
        return part if part.start < part.stop else None


def slice_ranges(ranges: Iterable[EpochRange], start: int, stop: int) -> Iterator[EpochRange]:
    """The non-empty ranges that make up the slice `[start:stop]` of the concatenated `ranges`."""
    for item in ranges:
        first, last = item.start + max(start, 0), min(item.start + stop, item.stop)
        if first < last:
            yield EpochRange(item.segment_start, item.segment_stop, first, last)
        start, stop = start - (item.stop - item.start), stop - (item.stop - item.start)


class BatchPlan(NamedTuple):
    """One consumer's samples, as `full_count` batches of `batch_size` and then `last_sizes`."""

    start: int
    stop: int
    batch_size: int
    full_count: int
    last_sizes: tuple[int, ...]
    limit: int
    """The start of the next consumer. It differs from `stop` if samples are repeated or dropped."""

    @property
    def batch_count(self) -> int:
        return self.full_count + len(self.last_sizes)

    def iterate_sizes(self) -> Iterator[int]:
        return chain(repeat(self.batch_size, self.full_count), self.last_sizes)

    def count_samples(self, step: int) -> int:
        """The number of samples in the first `step` batches."""
        last_sizes = self.last_sizes[: max(step - self.full_count, 0)]
        return min(step, self.full_count) * self.batch_size + sum(last_sizes)


@dataclass(frozen=True, slots=True)
class RankAssignment:
    """Which samples one consumer reads in one pass, and in what order.

    The assignment may depend on `seed` and `epoch`, which all consumers share. `pass_index` only
    reorders a consumer's own samples, so an extra pass by one consumer cannot make the others
    repeat or miss samples.
    """

    seed: int | None = None
    epoch: int = 0
    rank: int = 0
    world_size: int = 1
    worker_index: int = 0
    worker_count: int = 1
    pass_index: int = 0
    batch_size: int = 1
    """A rank's workers get whole batches, and the last worker also gets the remainder."""
    drop_last: bool = False
    """Whether samples are dropped, to give all ranks equally many full batches."""
    allow_repeats: bool = False
    """Whether a sample is repeated where resizing cannot give all ranks equally many batches."""
    has_random_pass: bool = False
    """Whether `pass_index` was drawn at random, and so differs between ranks."""
    remaining: tuple[EpochRange, ...] | None = None
    """What a resumed pass divides among the consumers, in place of the whole epoch."""
    resumes_one_worker: bool = False
    """Whether `remaining` is that of the workers with this `worker_index` alone."""

    @property
    def requires_equal_counts(self) -> bool:
        """Whether all ranks must get equally many batches, even if not each sample exactly once."""
        return self.world_size > 1 and (self.drop_last or self.allow_repeats)

    def get_range(self, total: int) -> tuple[int, int]:
        """This consumer's range of `total` items. The ranks' ranges differ by at most one."""
        return self.plan_batches(total)[:2]

    def plan_batches(self, total: int) -> BatchPlan:
        """This consumer's range of `total` samples, and the batches that it makes of them."""
        if self.remaining is not None:
            total = sum(item.stop - item.start for item in self.remaining)
        size, used = self.batch_size, total - (total % self.world_size if self.drop_last else 0)
        start, stop = (used * rank // self.world_size for rank in (self.rank, self.rank + 1))
        limit = stop if self.rank + 1 < self.world_size else total
        min_count, extra_count = divmod(used, self.world_size)
        # Ranks with `min_count + 1` samples would then have a batch more than the others.
        is_uneven = extra_count > 0 and min_count % size == 0
        can_resize = size > 1 and min_count > 0
        if is_uneven and not can_resize and self.allow_repeats:
            stop = start + min_count + 1  # Overlaps the next rank. The last rank is never short.
        # Equal on all ranks, so that the workers with one index also make equally many batches.
        full_count = min_count // size
        remainder = stop - start - full_count * size
        last_sizes: tuple[int, ...] = (remainder,) if remainder and not self.drop_last else ()
        if is_uneven and can_resize:
            # Every rank halves its last full batch, so that the ranks' steps have similar sizes.
            full_count, half = full_count - 1, (size + remainder) // 2
            last_sizes = (size + remainder - half, half)
        index, count = (0, 1) if self.resumes_one_worker else (self.worker_index, self.worker_count)
        first, last = full_count * index // count, full_count * (index + 1) // count
        if index + 1 < count:
            stop = limit = start + last * size
            last_sizes = ()
        return BatchPlan(start + first * size, stop, size, last - first, last_sizes, limit)

    def list_ranges(self, plan: BatchPlan, start: int, stop: int) -> list[EpochRange]:
        """The positions in the epoch of the samples from `start` up to `stop` of the pass."""
        bounds = pairwise((0, plan.start, plan.limit, max(plan.limit, plan.stop)))
        segments = (EpochRange(*pair, *pair) for pair in bounds)
        return list(
            slice_ranges(segments if self.remaining is None else self.remaining, start, stop)
        )

    def get_run_ranges(self, counts: Indices) -> tuple[Indices, Indices]:
        """Returns this consumer's start and stop in each consecutive run of `counts` samples."""
        start, stop = self.get_range(int(counts.sum()))
        offsets = np.cumsum(counts) - counts
        return np.clip(start - offsets, 0, counts), np.clip(stop - offsets, 0, counts)

    def get_thread_count(self, host_thread_count: int | None = None) -> int:
        """This worker's share of the host's threads, which are by default its cores."""
        if host_thread_count:
            return max(host_thread_count // self.worker_count, 1)
        return max(min(count_usable_cores() // self.worker_count, TUNING.max_reader_threads), 1)

    def create_shared_generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([0, self.seed or 0, self.epoch, *key])

    def create_local_generator(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([1, self.seed or 0, self.epoch, self.pass_index, *key])


def create_assignment(
    shuffle: int | None, epoch: int, rank: int, world_size: int, size: int | None, drop_last: bool
) -> RankAssignment:
    """Validates a user's arguments. `shuffle` is a seed, or True for a new order on every call."""
    validate_integer("shuffle", 0 if shuffle is None else shuffle, 0)
    validate_integer("epoch", epoch, 0)
    validate_integer("world_size", world_size, 1)
    validate_integer("rank", rank, 0)
    if rank >= world_size:
        raise UsageError(f"rank is {rank}, and must be below world_size, which is {world_size}.")
    seed = None if shuffle is None or shuffle is False else int(shuffle)
    assignment = RankAssignment(seed, int(epoch), int(rank), int(world_size), drop_last=drop_last)
    if shuffle is True:  # Ranks cannot agree on a random seed, so only `pass_index` is random.
        assignment = replace(
            assignment, seed=0, pass_index=secrets.randbits(48), has_random_pass=True
        )
    return replace(assignment, batch_size=int(size or 1))


def validate_integer(subject: str, value: object, minimum: int) -> None:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise UsageError(f"{subject} is {value!r}, and must be a whole number, at least {minimum}.")
