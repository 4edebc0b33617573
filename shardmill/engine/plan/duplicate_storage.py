"""Detects samples whose stored data a dataset would hold under two names.

Two samples are duplicates if the storage of every one of their arrays overlaps. If one array
differs, the others are merely shared, as coordinates or a calibration are. Rows and tiles with
one dominant array are judged by that alone.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from shardmill.core.batch import Key
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Indices
from shardmill.engine.match.aliases import FileId, get_file_id
from shardmill.sources.base import Bounds, SampleStorage, StorageRegion

_UNBOUNDED = (0, 2**62, 1)


class Claim(NamedTuple):
    """The storage that the samples of one file, group or dataset are read from."""

    key: str
    storage: SampleStorage
    """Its regions name files by absolute path."""
    is_new: bool
    """False for samples of the dataset that the run appends to."""

    def __str__(self) -> str:
        return str(Key(self.key, self.storage.path))


class StorageIndex:
    """Resolves the regions of `claims` to arrays, whatever name a file or an array goes by."""

    def __init__(self, claims: Iterable[Claim]) -> None:
        self.get_file_id: Callable[[str], FileId] = functools.cache(get_file_id)
        self.addresses: dict[FileId, dict[str, int]] = defaultdict(dict)
        """The arrays that links and mappings lead to, by their file and path."""
        for claim in claims:
            for region in chain.from_iterable(claim.storage.features.values()):
                if region.address is not None:
                    self.addresses[self.get_file_id(region.file)][region.path] = region.address

    def find_address(self, file: str, path: str) -> int | None:
        """`path` may continue into the fields of a compound array, or lie in a raw file."""
        addresses = self.addresses.get(self.get_file_id(file), {})
        while path and path not in addresses:
            path = path.rpartition("/")[0]
        return addresses.get(path)

    def get_array_id(self, region: StorageRegion) -> Hashable:
        address = region.address
        if address is None:
            address = self.find_address(region.file, region.path)
        return self.get_file_id(region.file), region.path if address is None else address


_Selection = tuple[int, Bounds | None]
"""The index of a claim, and the elements that it reads from one array."""


def validate_no_duplicates(claims: Sequence[Claim], index: StorageIndex) -> None:
    """Raises if a new claim duplicates another claim, or if its own rows repeat."""
    by_feature: dict[str, dict[Hashable, list[_Selection]]] = defaultdict(lambda: defaultdict(list))
    for claim_index, claim in enumerate(claims):
        for name, regions in claim.storage.features.items():
            for region in regions:
                by_feature[name][index.get_array_id(region)].append((claim_index, region.bounds))
    # Any feature of a claim finds its duplicates. A shared array would pair all claims.
    pair_counts = {
        name: sum(_sort_by_best_axis(group)[2] for group in arrays.values() if len(group) > 1)
        for name, arrays in by_feature.items()
    }
    names = {min(claim.storage.features, key=pair_counts.__getitem__) for claim in claims}
    checked_pairs = set()
    for name in sorted(names):
        for pair in chain.from_iterable(map(_find_overlapping_pairs, by_feature[name].values())):
            first, second = (claims[claim_index] for claim_index in sorted(pair))
            if pair not in checked_pairs and (first.is_new or second.is_new):
                checked_pairs.add(pair)
                _validate_pair(first, second, name, index)


def _find_shared_region(
    first: Claim, second: Claim, name: str, index: StorageIndex
) -> StorageRegion | None:
    arrays: dict[Hashable, list[_Selection]] = defaultdict(list)
    regions: dict[Hashable, StorageRegion] = {}
    for claim_index, claim in enumerate([first] if first is second else [first, second]):
        for region in claim.storage.features[name]:
            regions[array_id := index.get_array_id(region)] = region
            arrays[array_id].append((claim_index, region.bounds))
    for array_id, selections in arrays.items():
        if any(first is second or a != b for a, b in _find_overlapping_pairs(selections)):
            return regions[array_id]
    return None


def _find_overlapping_pairs(selections: Sequence[_Selection]) -> Iterator[tuple[int, int]]:
    if len(selections) < 2:
        return
    order, ends, _ = _sort_by_best_axis(selections)
    for position, end in enumerate(ends.tolist()):
        claim_index, bounds = selections[order[position]]
        for other_index, other_bounds in map(selections.__getitem__, order[position + 1 : end]):
            if all(map(_ranges_intersect, bounds or (), other_bounds or ())):
                yield claim_index, other_index


def _sort_by_best_axis(selections: Sequence[_Selection]) -> tuple[Indices, Indices, int]:
    """Sorts `selections` along the axis that separates them best.

    Returns their order, for each the end of the later ones that it can overlap, and the pair count.
    """
    sweeps = []
    for axis in range(min((len(bounds) for _, bounds in selections if bounds), default=1)):
        sides = np.array([bounds[axis] if bounds else _UNBOUNDED for _, bounds in selections])
        order = np.argsort(sides[:, 0], kind="stable")
        ends = np.searchsorted(sides[order, 0], sides[order, 1])
        sweeps.append((order, ends, int((ends - np.arange(1, len(ends) + 1)).sum())))
    return min(sweeps, key=lambda sweep: sweep[2])


def _ranges_intersect(first: tuple[int, int, int], second: tuple[int, int, int]) -> bool:
    dense, sparse = sorted((range(*first), range(*second)), key=lambda indices: indices.step)
    sparse = sparse[len(range(sparse.start, dense.start, sparse.step)) :]
    # The remainders modulo `dense.step` repeat after that many elements.
    return any(element in dense for element in islice(sparse, dense.step))


def _validate_pair(first: Claim, second: Claim, name: str, index: StorageIndex) -> None:
    """Raises if the claims overlap in all features. The error shows the array of `name`."""
    names, is_single = first.storage.features.keys(), not first.storage.is_divided
    if (first is second and is_single) or names != second.storage.features.keys():
        return
    if not all(_find_shared_region(first, second, feature, index) for feature in names):
        return
    region = _find_shared_region(first, second, name, index)
    assert region is not None
    array = Key(region.file, region.path)
    if first is second:
        raise ShardmillError(
            f"{first} maps elements of {array} more than once, so their samples would be written "
            "twice. Nothing was published. Correct the mappings, or convert the sources instead."
        )
    status = "" if first.is_new and second.is_new else " One of them is converted already."
    raise ShardmillError(
        f"{first} and {second} read the same stored data ({array}), so its samples would be "
        f"written twice.{status} Nothing was published. Narrow --input or --within to one of them."
    )
