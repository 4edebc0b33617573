"""The order of an epoch, as windows of blocks. Any position can be found without reading records.

A shuffle has four levels. Shards are permuted and grouped, and a group's blocks are permuted: the
seed and the epoch decide both, and so which records a segment has. A segment's blocks are then
divided into windows, and a window's records are permuted. Those two levels also depend on the
pass, and are stratified, so that a batch draws on as many parts of sorted data as it can.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from shardmill.core.features import Feature, Indices
from shardmill.core.hashing import compute_digest
from shardmill.core.image_encoding import estimate_decoded_bytes
from shardmill.core.tuning import TUNING
from shardmill.dataset.shard_reader import ShardReader, find_split_points, load_block_tables
from shardmill.loaders.rank_assignment import EpochRange, RankAssignment

_ALGORITHM_VERSION = 1
"""Increment it with any change of the order, so that older loader states are refused."""
_MAX_GROUP_SHARDS = 512
"""Bounds the indexes that are loaded before the first batch."""


class Blocks(NamedTuple):
    """Blocks of any shards, as columns."""

    shard: Indices
    block: Indices
    records: Indices
    raw_size: Indices

    def take(self, indices: Indices | slice) -> "Blocks":
        return Blocks(*(column[indices] for column in self))


class Window(NamedTuple):
    """Blocks whose records are reordered together, and then delivered from `start` up to `stop`."""

    blocks: Blocks
    start: int
    stop: int
    get_positions: Callable[[], Indices] | None = None
    """Gives each record's position after reordering, or -1 if another segment has it."""


def compute_algorithm_digest() -> str:
    """Also covers numpy's generator, whose results may change between releases."""
    generator = np.random.default_rng(0)
    sample = generator.permuted(generator.permutation(64).reshape(8, 8), axis=1).tolist()
    return compute_digest([_ALGORITHM_VERSION, TUNING.shuffle_window_bytes, sample])


def list_windows(
    shards: Sequence[ShardReader],
    assignment: RankAssignment,
    positions: EpochRange,
    chunk_size: int,
    features: Mapping[str, Feature],
) -> Iterator[Window]:
    """The windows that hold `positions`. One that is not reordered has about `chunk_size` bytes."""
    if assignment.seed is None:
        groups = [[index] for index in range(len(shards))]
    else:
        order = assignment.create_shared_generator().permutation(len(shards))
        parts = np.array_split(order, math.ceil(len(shards) / _MAX_GROUP_SHARDS))
        groups = [sorted(part.tolist()) for part in parts]
    offset = 0
    for group in groups:
        count = sum(shards[index].shard.records for index in group)
        if part := positions.clip_to(offset, count):
            blocks = _list_blocks(shards, group)
            sizes = estimate_decoded_bytes(features, blocks.records, blocks.raw_size)
            blocks = blocks._replace(raw_size=sizes)
            if assignment.seed is None:
                yield from _list_chunks(blocks, part.start, part.stop, chunk_size)
            else:
                yield from _shuffle_group(blocks, assignment, part, chunk_size)
        offset += count


def _list_blocks(shards: Sequence[ShardReader], group: list[int]) -> Blocks:
    tables = load_block_tables([shards[index] for index in group])
    counts = [len(table.records) for table in tables]
    columns = [(np.arange(len(table.records)), table.records, table.raw_size) for table in tables]
    return Blocks(np.repeat(group, counts), *np.concatenate(columns, axis=1))


def _list_chunks(blocks: Blocks, start: int, stop: int, chunk_size: int) -> Iterator[Window]:
    """The records from `start` up to `stop`, in the order of `blocks`."""
    offsets = np.append(0, np.cumsum(blocks.records))
    first, last = int(offsets.searchsorted(start, "right")) - 1, int(offsets.searchsorted(stop))
    inner = (first + index for index in find_split_points(blocks.raw_size[first:last], chunk_size))
    for i, j in pairwise([first, *inner, last]):
        low, high = int(offsets[i]), int(offsets[j])
        yield Window(blocks.take(slice(i, j)), max(start - low, 0), min(stop, high) - low)


def _shuffle_group(
    blocks: Blocks, assignment: RankAssignment, part: EpochRange, chunk_size: int
) -> Iterator[Window]:
    key = 1 + int(blocks.shard[0]), part.segment_start
    shared, local = (
        assignment.create_shared_generator(key[0]),
        assignment.create_local_generator(*key),
    )
    start, stop = part.start - part.segment_start, part.stop - part.segment_start
    if blocks.raw_size.sum() <= TUNING.shuffle_window_bytes // 4:  # Too few blocks to divide.
        positions = np.full(blocks.records.sum(), -1)
        selected = shared.permutation(len(positions))[part.segment_start : part.segment_stop]
        positions[selected] = local.permutation(len(selected))
        yield Window(blocks, start, stop, lambda: positions)
        return
    order = shared.permutation(len(blocks.records))
    offsets = np.empty_like(order)
    offsets[order] = np.cumsum(blocks.records[order]) - blocks.records[order]
    # Each block has this segment's records from `firsts` up to `lasts`.
    firsts, lasts = (np.clip(bound - offsets, 0, blocks.records) for bound in part[:2])
    selected = np.flatnonzero(firsts < lasts)
    if blocks.records.max() == 1:
        yield from _list_chunks(blocks.take(local.permutation(selected)), start, stop, chunk_size)
        return
    window_size = max(TUNING.shuffle_window_bytes, chunk_size)
    window_count = min(math.ceil(blocks.raw_size[selected].sum() / window_size), len(selected))
    # Of every `window_count` consecutive blocks, each window gets one.
    strata = np.tile(np.arange(window_count), (math.ceil(len(selected) / window_count), 1))
    window_indices = local.permuted(strata, axis=1).ravel()[: len(selected)]
    counts = np.bincount(window_indices, (lasts - firsts)[selected]).astype(np.int64).tolist()
    for index, count in enumerate(counts):
        if max(start, 0) < min(stop, count):
            members = selected[window_indices == index]
            generator = assignment.create_local_generator(*key, 1 + index)
            bounds = firsts[members], lasts[members], blocks.records[members]
            get_positions = partial(_permute_records, generator, *bounds)
            yield Window(blocks.take(members), max(start, 0), min(stop, count), get_positions)
        start, stop = start - count, stop - count


def _permute_records(
    generator: np.random.Generator, firsts: Indices, lasts: Indices, counts: Indices
) -> Indices:
    """Makes rounds, each of which takes a random record of every block, in a random order."""
    block_count, record_count = len(counts), int((lasts - firsts).sum())
    rounds = np.arange(math.ceil(record_count / block_count) * block_count).reshape(-1, block_count)
    by_block = generator.permuted(rounds, axis=1, out=rounds).T.copy()
    positions = generator.permuted(by_block, axis=1, out=by_block)[by_block < record_count]
    if record_count == counts.sum():
        return positions
    run_lengths = np.stack((firsts, lasts - firsts, counts - lasts), axis=1).ravel()
    all_positions = np.full(counts.sum(), -1)
    all_positions[np.repeat(np.tile([False, True, False], block_count), run_lengths)] = positions
    return all_positions
