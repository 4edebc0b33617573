"""The lines of `rejected.jsonl` that stand for several samples.

Such a line describes its first sample as any other line does, and adds `count` and a set of
indices: `ranges`, a list of inclusive `[first, last]` pairs, or `bitmap`, base64 in which bit `i`,
most significant first, stands for the index `bitmap_start + i`. An index is a row or, if the line
has `parts_per_row`, `row * parts_per_row + part`.
"""

import base64
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import Any

import numpy as np

from shardmill.core.batch import Key
from shardmill.core.features import Indices

MAX_SINGLE_LINES = 1000
"""A dataset with at most this many rejected samples has one line for each."""

_MAX_READABLE_RANGES = 100
"""Up to this count, ranges are preferred to a bitmap even if they are longer."""


def encode_samples(rows: Indices, parts: Indices) -> dict[str, Any]:
    """Returns the keys of a line for distinct samples. -1 stands for no row or no part."""
    entry: dict[str, Any] = {"count": len(rows)}
    indices = np.maximum(rows, 0)
    if parts[0] >= 0:
        entry["parts_per_row"] = int(parts.max()) + 1
        indices = indices * entry["parts_per_row"] + parts
    indices.sort()
    gaps = np.flatnonzero(np.diff(indices) > 1)
    first, last = int(indices[0]), int(indices[-1])
    ranges_size, bitmap_size = len(gaps) * (2 * len(str(last)) + 4), (last - first) // 6
    if len(gaps) < _MAX_READABLE_RANGES or ranges_size <= 2 * bitmap_size:
        firsts, lasts = indices[np.append(0, gaps + 1)], indices[np.append(gaps, -1)]
        return entry | {"ranges": np.stack([firsts, lasts], axis=1).tolist()}
    bits = np.zeros(last - first + 1, bool)
    bits[indices - first] = True
    bitmap = base64.b64encode(np.packbits(bits).tobytes()).decode()
    return entry | {"bitmap_start": first, "bitmap": bitmap}


def count_samples(entry: Mapping[str, Any]) -> int:
    """Returns the number of samples that a parsed line stands for."""
    return int(entry.get("count", 1))


def iterate_keys(entry: Mapping[str, Any]) -> Iterator[Key]:
    """Yields the key of each sample of a parsed line, in ascending order."""
    first_key = Key(entry["file"], entry.get("path", ""), entry.get("row"), entry.get("part"))
    if "count" not in entry:
        yield first_key
        return
    runs: list[Iterable[int]] = [range(first, last + 1) for first, last in entry.get("ranges", ())]
    if "bitmap" in entry:
        bits = np.unpackbits(np.frombuffer(base64.b64decode(entry["bitmap"]), np.uint8))
        runs.append(map(int, np.flatnonzero(bits) + entry["bitmap_start"]))
    for index in chain.from_iterable(runs):
        row, part = divmod(index, entry["parts_per_row"]) if "part" in entry else (index, None)
        yield first_key._replace(row=row if "row" in entry else None, part=part)
