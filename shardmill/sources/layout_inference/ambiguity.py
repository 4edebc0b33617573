"""The error for files that allow several layouts, and the ranking of its choices."""

import shlex
from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardmill.core.errors import UsageError
from shardmill.core.features import format_shape
from shardmill.core.units import format_count
from shardmill.sources.grids import Arrays, count_tiles
from shardmill.sources.layout import Layout
from shardmill.sources.layout_inference import heuristics
from shardmill.sources.layout_inference.heuristics import GroupPattern, are_series, group_by_extent

_MAX_ROWS_PER_GROUP_SAMPLE = 5000
_MAX_LISTED = 4

type _ScoredChoices = list[tuple[float, Choice]]


class Choice(NamedTuple):
    settings: dict[str, str]
    description: str


class AmbiguousLayoutError(UsageError):
    def __init__(self, problem: str, choices: Sequence[Choice]) -> None:
        self.problem, self.choices = problem, choices
        super().__init__(problem, choices)

    def __str__(self) -> str:
        rows = [
            (" ".join(f"--{name} {shlex.quote(value)}" for name, value in settings.items()), text)
            for settings, text in self.choices
        ]
        width = min(max(len(flags) for flags, _ in rows), 48)
        lines = [f"  {flags:<{width}}  {text}" for flags, text in rows]
        return "\n".join([f"{self.problem} Choose one:", *lines])


def describe_arrays(arrays: Arrays) -> str:
    names = sorted(arrays, key=lambda name: -arrays[name].inline_bytes)[:_MAX_LISTED]
    texts = [f"'{name}' {format_shape(arrays[name].shape)}" for name in names]
    return ", ".join(texts) + (" and more" if len(arrays) > _MAX_LISTED else "")


def format_ambiguity(location: str, arrays: Arrays) -> str:
    subject = f"'{location}'" if location else "it"
    text = f"{subject} holds {describe_arrays(arrays)}, which leaves open what a sample is."
    if matrices := heuristics.find_sparse_matrices(arrays):
        name = f"'{matrices[0].group}'" if matrices[0].group else "It"
        text += f" {name} is a sparse matrix, which rows and tiles leave out."
    return text


def list_choices(
    layout: Layout, arrays: Arrays, is_multifile: bool, pattern: GroupPattern | None, member: Arrays
) -> list[Choice]:
    """The possible layouts, the likeliest first.

    `arrays` are those of a whole file or `within` match, and may be empty if there is a `pattern`.
    `member` has those of one of its members.
    """
    scored = _score_ungrouped(layout, arrays, is_multifile)
    tiled_arrays, within = arrays, {}
    if pattern:
        scored += _score_grouped(pattern, member)
        if pattern.is_dominant:
            tiled_arrays, within = member, {"within": pattern.within}
    choices = [choice for _, choice in sorted(scored, key=lambda item: -item[0])]
    shape = heuristics.get_largest_array(tiled_arrays).shape if tiled_arrays else ()
    if shape and 0 not in shape:
        tile = tuple(min(size, 64) for size in shape[:2])
        tiled = layout.model_copy(update={"tile": tile, "edge": "drop"})
        settings = {"tile": ",".join(map(str, tile)), "edge": "drop"} | within
        for choice in list_row_choices(tiled, tiled_arrays, settings)[:1]:
            choices.append(Choice(choice.settings, "each tile of that size is a sample"))
    return choices


def _score_ungrouped(layout: Layout, arrays: Arrays, is_multifile: bool) -> _ScoredChoices:
    level = "group" if layout.within else "file"
    whole_choice = Choice({"sample": level}, f"each {level} is a sample")
    if not arrays:
        return [(1, whole_choice)]
    row_choices = list_row_choices(layout, arrays, {"sample": "row"})
    # Many files whose arrays differ in length are usually episodes, which rows would truncate.
    is_one_sample = heuristics.are_image_layers(arrays) or (is_multifile and len(row_choices) > 1)
    score: float = 3 if is_one_sample else 6 if _count_rows(arrays) < 2 else 1
    scored = [(score, whole_choice), *((2, choice) for choice in row_choices)]
    if are_series(arrays, min_count=2):
        score = 5 if are_series(arrays) else 0.5
        scored.append((score, Choice({"sample": "dataset"}, "each array is a sample")))
    return scored


def _score_grouped(pattern: GroupPattern, arrays: Arrays) -> _ScoredChoices:
    group = f"group like '{pattern.members[0]}'"
    is_table = len(group_by_extent(Layout(), arrays)) == 1
    is_short = pattern.is_conclusive and _count_rows(arrays) < _MAX_ROWS_PER_GROUP_SAMPLE
    options = [(9 if is_short or not is_table else 7, "group", group)]
    if not heuristics.find_sparse_matrices(arrays):
        options.append((8, "row", f"row in a {group}"))
    if are_series(arrays, min_count=2):
        options.append((5, "dataset", "array"))
    # A pattern that omits most arrays, such as a model's weights, ranks below the whole file.
    divisor, within = 1 if pattern.is_dominant else 10, {"within": pattern.within}
    return [
        (score / divisor, Choice({"sample": sample} | within, f"each {noun} is a sample"))
        for score, sample, noun in options
    ]


def _count_rows(arrays: Arrays) -> int:
    return next(iter(heuristics.get_largest_array(arrays).shape), 0)


def list_row_choices(layout: Layout, arrays: Arrays, settings: dict[str, str]) -> list[Choice]:
    """A choice for each table in `arrays` that gives rows, or tiles if `layout.tile` is set."""
    matrices = heuristics.find_sparse_matrices(arrays)
    components = {name for matrix in matrices for name in matrix.components}
    tables = group_by_extent(layout, {n: arrays[n] for n in arrays if n not in components})
    # By default, rows and tiles use all of `layout.features`, or else the only table.
    named = [name for name in arrays if arrays[name].shape] if layout.features else None
    choices = []
    for table in _sort_by_array_count(tables)[:_MAX_LISTED]:
        extent = heuristics.get_shared_extent(layout, next(iter(table.values())).shape) or ()
        usable = [name for name, array in table.items() if not (layout.tile and array.is_ragged)]
        if not usable or 0 in count_tiles(layout, extent, layout.edge):
            continue
        if matrices and matrices[0].row_count != extent[0]:
            continue
        noun = f"tiles of {format_shape(extent)}" if layout.tile else format_count(extent[0], "row")
        is_default = len(tables) == 1 and len(usable) == len(named or table) and not matrices
        features = {} if is_default else {"features": ",".join(_collapse_groups(usable, arrays))}
        choices.append(Choice(settings | features, f"the samples are the {noun}"))
    return choices


def _sort_by_array_count(tables: Sequence[Arrays]) -> list[Arrays]:
    """Most arrays first. Tables with equal row types are splits of one, and keep their order."""
    counts: dict[frozenset[object], int] = {}

    def get_sort_key(table: Arrays) -> int:
        row_types = frozenset((array.dtype, array.shape[1:]) for array in table.values())
        return -counts.setdefault(row_types, len(table))

    return sorted(tables, key=get_sort_key)


def _collapse_groups(selected: Collection[str], names: Collection[str]) -> list[str]:
    """`selected`, with a group in place of its contents if all of its `names` are selected."""
    partial_groups = {name.rpartition("/")[0] for name in names if name not in selected} | {""}

    def collapse_name(name: str) -> str:
        group = name.rpartition("/")[0]
        return name if any(f"{g}/".startswith(f"{group}/") for g in partial_groups) else group

    return list(dict.fromkeys(map(collapse_name, selected)))
