"""Classifies arrays by their shapes and paths: table columns, image layers, series or groups."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardmill.core.features import STRING
from shardmill.input_formats.base import Shape
from shardmill.sources.feature_arrays import FeatureArray
from shardmill.sources.grids import Arrays, get_row_axis
from shardmill.sources.layout import Layout
from shardmill.storage import escape_glob

_NUMBERED_NAME = re.compile(r"(\D*)[0-9]+")
_MIN_UNNUMBERED_GROUPS = 8
_SPARSE_COMPONENTS = {"indptr": ("indices", "data"), "jc": ("ir", "data")}
"""The offsets array of a compressed sparse matrix, and its siblings, in SciPy and in MATLAB."""


def get_largest_array(arrays: Arrays) -> FeatureArray:
    return max(arrays.values(), key=lambda array: array.inline_bytes)


def get_shared_extent(layout: Layout, shape: Shape) -> Shape | None:
    """The row count or the tiled axes, which arrays must share to be partitioned together."""
    if layout.tile:
        return shape[: len(layout.tile)] if len(shape) >= len(layout.tile) else None
    axis = 0 if shape[1:] == (1,) else get_row_axis(layout.axis, shape)
    return None if axis is None else (shape[axis],)


def group_by_extent(layout: Layout, arrays: Arrays) -> list[Arrays]:
    """Groups `arrays` into tables of one extent, largest first. Omits small auxiliary tables."""
    tables: dict[Shape, dict[str, FeatureArray]] = defaultdict(dict)
    for name, array in arrays.items():
        if (extent := get_shared_extent(layout, array.shape)) is not None:
            tables[extent][name] = array
    if not tables:
        return []
    sizes = {extent: _get_table_bytes(table) for extent, table in tables.items()}
    main, *others = sorted(tables, key=lambda extent: -sizes[extent])
    main_row_shapes = {array.shape[1:] for array in tables[main].values()} - {()}

    def is_significant(extent: Shape) -> bool:
        # Labels that lack one row are an error to report, however few bytes they have.
        has_similar_length = sizes[extent] > 0 and 10 * abs(extent[0] - main[0]) <= main[0]
        is_split = any(array.shape[1:] in main_row_shapes for array in tables[extent].values())
        is_large = 10 * sizes[extent] >= sizes[main]
        return is_large or is_split or (has_similar_length and not layout.tile)

    return [tables[extent] for extent in [main, *filter(is_significant, others)]]


def _get_table_bytes(table: Arrays) -> int:
    """A single list of strings, such as class names, counts as 0 unless it has many opaque items."""
    first, *others = table.values()
    if not others and first.dtype == STRING and not (first.is_opaque and first.shape[0] > 1000):
        return 0
    return sum(array.inline_bytes for array in table.values())


def list_sibling_scalars(arrays: Arrays, table: Collection[str]) -> list[str]:
    """Numeric scalars in the groups that hold `table`, such as the label of a whole recording."""
    groups = {name.rpartition("/")[0] for name in table}
    scalars = (name for name, array in arrays.items() if not array.shape and array.dtype != STRING)
    return [name for name in scalars if name.rpartition("/")[0] in groups]


def is_one_table(tables: Sequence[Arrays], arrays: Arrays, has_attributes: bool) -> bool:
    """Whether `arrays`, grouped as `tables`, are unambiguously the columns of one table."""
    if len(tables) != 1 or len(table := tables[0]) < 2:
        return False
    other_shapes = [array.shape for name, array in arrays.items() if name not in table]
    shape = get_largest_array(table).shape
    is_map_with_coordinates = len(shape) == 2 and shape[1:] in other_shapes and has_attributes
    if shape[0] < 2 or is_map_with_coordinates:
        return False
    if len({array.shape[1:2] for array in table.values()}) > 1:
        return True
    # The second axes are equal too, as in the layers of one image or in many recordings.
    are_numbered = all(re.search(r"[0-9]", name) for name in table)
    return len(shape) == 1 and not has_attributes and not are_numbered


def are_series(arrays: Arrays, min_count: int = 4) -> bool:
    """Whether there are several arrays of one dtype and rank, which may each be a sample."""
    types = {(array.dtype, len(array.shape), array.is_ragged) for array in arrays.values()}
    return len(types) == 1 and len(arrays) >= min_count


def are_image_layers(arrays: Arrays) -> bool:
    """Whether the largest array is more likely one image, or a layer of one, than many rows."""
    largest = get_largest_array(arrays)
    shape, shapes = largest.shape, [array.shape for array in arrays.values()]
    if len(shape) < 2 or shape[1] < 16 or shape[0] > 4 * shape[1]:
        return False
    is_rgb = largest.dtype == "uint8" and shape[2:] in ((3,), (4,))
    channels_first = any(len(s) == 3 and s[0] <= 4 and s[1:] in shapes for s in shapes)
    return is_rgb or channels_first or sum(other[:2] == shape[:2] for other in shapes) > 1


class SparseMatrix(NamedTuple):
    group: str
    components: list[str]
    row_count: int
    """The size of its compressed axis."""


def find_sparse_matrices(arrays: Arrays) -> list[SparseMatrix]:
    """The compressed sparse matrices among `arrays`, the one with the most values first."""
    matrices = []
    for name, array in arrays.items():
        group, offsets_name = posixpath.split(name)
        siblings = [posixpath.join(group, n) for n in _SPARSE_COMPONENTS.get(offsets_name, ())]
        if siblings and siblings[0] in arrays:
            matrices.append(SparseMatrix(group, [name, *siblings], array.stored.size - 1))
    return sorted(matrices, key=lambda matrix: -arrays[matrix.components[1]].stored.size)


class GroupPattern(NamedTuple):
    """Groups that hold arrays of the same names, and so may each be a sample."""

    within: str
    members: list[str]
    is_numbered: bool
    is_dominant: bool
    """Whether at least half of the scanned arrays have a name that is common among the members."""

    @property
    def is_conclusive(self) -> bool:
        return self.is_numbered or len(self.members) >= _MIN_UNNUMBERED_GROUPS


def find_group_pattern(
    paths: Collection[str], requested: Collection[str], min_count: int
) -> GroupPattern | None:
    """The pattern that covers most `paths`. Only `requested` arrays count, if there are any."""
    scored: list[tuple[tuple[int, bool, int], GroupPattern]] = []
    split_paths = [path.split("/") for path in paths]
    prefixes = tuple(f"{path}/" for path in requested) or ""
    for depth in range(1, max(map(len, split_paths), default=0)):
        contents: dict[str, set[str]] = defaultdict(set)
        for components in split_paths:
            if (relative := "/".join(components[depth:])) and f"{relative}/".startswith(prefixes):
                contents["/".join(components[:depth])].add(relative)
        counts = Counter(map(frozenset, contents.values()))
        common = max(counts, key=lambda names: (counts[names], len(names)), default=frozenset())
        if counts[common] < min_count:
            continue
        members = [p for p, names in contents.items() if 2 * len(names & common) >= len(common)]
        globs = list(map(_build_glob, zip(*(path.split("/") for path in members), strict=True)))
        array_count = sum(len(contents[member] & common) for member in members)
        is_numbered, is_dominant = globs[-1].endswith("[0-9]*"), 2 * array_count >= len(paths)
        pattern = GroupPattern("/" + "/".join(globs), members, is_numbered, is_dominant)
        scored.append(((array_count, is_numbered, len(members)), pattern))
    return max(scored, key=lambda item: item[0])[1] if scored else None


def _build_glob(names: Sequence[str]) -> str:
    stems = {match and match[1] for match in map(_NUMBERED_NAME.fullmatch, names)}
    if len(stems) == 1 and None not in stems:
        return escape_glob(str(stems.pop())) + "[0-9]*"
    return escape_glob(names[0]) if len(set(names)) == 1 and len(names) > 1 else "*"


def widen_glob(within: str, others: Sequence[str]) -> str:
    """Replaces each component of `within` with `*` where `others` of equal depth differ from it."""
    globs = [glob.split("/") for glob in {within, *others} if glob.count("/") == within.count("/")]
    return "/".join(names[0] if len(set(names)) == 1 else "*" for names in zip(*globs, strict=True))
