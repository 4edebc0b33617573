"""Rules for common file layouts. They apply only where shapes alone leave the layout ambiguous."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from shardmill.input_formats.time_units import is_time_point
from shardmill.sources import patterns
from shardmill.sources.grids import Arrays
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.layout_inference import heuristics
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError, Choice
from shardmill.sources.layout_inference.heuristics import get_largest_array, get_shared_extent
from shardmill.sources.value_types import get_value_type
from shardmill.storage import escape_glob

_CELL_FEATURE = re.compile(r"X|barcodes|(obs|obsm|layers)(/(?!(.*/)?(__)?categories(/|$)).+)?")
"""The arrays of AnnData and 10x that have a row for each cell, without their code tables."""
_TIME_NAMES = frozenset(["t", "time", "times", "valid_time"])
_METADATA_GROUPS = ("metadata/", "meta/")
_MULTISCALE_ATTRIBUTES = frozenset(["multiscales", "ome"])
_SEPARATED_SPLIT = re.compile(r"^\{split\}[\W_]*|[\W_]*\{split\}")

type LayoutKeys = dict[str, Any]


def match_common_layout(
    layout: Layout, arrays: Arrays, attribute_names: Collection[str], has_many_files: bool
) -> LayoutKeys | None:
    """The keys that the first applicable rule sets, given a whole file's arrays and attributes."""
    largest_name = max(arrays, key=lambda name: arrays[name].inline_bytes)
    if not _MULTISCALE_ATTRIBUTES.isdisjoint(attribute_names):  # OME-Zarr's full resolution.
        return {"sample": "file", "features": {"image": Origin(path=largest_name)}}
    return (
        _match_split_arrays(layout, arrays, largest_name)
        or _match_cells(arrays)
        or _match_time_steps(arrays, has_many_files)
        or _match_last_axis(arrays)
        or _match_table_with_metadata(arrays)
    )


def _select_rows(arrays: Arrays, row_count: int, axis: int = 0) -> LayoutKeys:
    layout = Layout(axis=axis)
    names = [n for n, a in arrays.items() if get_shared_extent(layout, a.shape) == (row_count,)]
    return {"sample": "row", "axis": axis, "features": {name: Origin(path=name) for name in names}}


def _match_split_arrays(layout: Layout, arrays: Arrays, largest_name: str) -> LayoutKeys | None:
    """Arrays such as `train_images` and `test_images`, or `x_train` and `x_test`."""
    names_by_template = defaultdict[str, dict[str, str]](dict)
    for name, array in arrays.items():
        group, base_name = posixpath.split(name)
        if array.shape and (split := patterns.find_split_name(base_name)):
            template = posixpath.join(group, patterns.SPLIT_IN_NAME.sub("{split}", base_name))
            names_by_template[template][split] = name
    main = next((t for t, names in names_by_template.items() if largest_name in names.values()), "")
    if not main or len(names_by_template[main]) < 2:
        return None
    row_counts = {split: arrays[name].shape[0] for split, name in names_by_template[main].items()}
    splits = sorted(row_counts, key=lambda split: -row_counts[split])
    if not (kept := [split for split in splits if split in layout.split_globs]):
        if layout.split_globs:
            return None
        choice = Choice({"keep_splits": ",".join(splits)}, "the rows of each split's arrays")
        raise AmbiguousLayoutError(f"names like '{largest_name}' give the splits.", [choice])
    features = {}
    for template, names in names_by_template.items():
        if all(
            split in names and arrays[names[split]].shape[0] == row_counts[split] for split in kept
        ):
            name = _SEPARATED_SPLIT.sub("", posixpath.basename(template)) or "data"
            name = posixpath.join(posixpath.dirname(template), name)
            features[name] = Origin(path="" if template == main else f"/{template}")
    alternatives = f"{{{','.join(kept)}}}" if len(kept) > 1 else kept[0]
    within = "/" + alternatives.join(map(escape_glob, main.split("{split}")))
    return {"sample": "row", "within": within, "features": features}


def _match_cells(arrays: Arrays) -> LayoutKeys | None:
    """A matrix `X` beside AnnData's `obs` or 10x's `barcodes`, at the root or in one group."""
    matrices = [name for name in arrays if posixpath.basename(name) == "X"]
    if not matrices:
        return None
    matrix = min(matrices, key=len)
    prefix, shape = matrix.removesuffix("X"), arrays[matrix].shape
    cell_arrays = {
        name: array
        for name, array in arrays.items()
        if name.startswith(prefix) and _CELL_FEATURE.fullmatch(name.removeprefix(prefix))
    }
    return _select_rows(cell_arrays, shape[0]) if len(shape) == 2 and len(cell_arrays) > 1 else None


def _match_time_steps(arrays: Arrays, has_many_files: bool) -> LayoutKeys | None:
    """A time coordinate for one axis of a grid. Without dates, each of many files may be an episode."""
    shape = get_largest_array(arrays).shape
    name = next((name for name in arrays if name.lower() in _TIME_NAMES), None)
    if name is None or len(shape) < 2 or arrays[name].shape[1:] not in ((), (1,)):
        return None
    step_count = arrays[name].stored.size
    has_dates = is_time_point(get_value_type(arrays[name].stored).units or "")
    if (
        step_count < 2
        or step_count not in (shape[0], shape[-1])
        or (has_many_files and not has_dates)
    ):
        return None
    if shape[0] == shape[-1] and not has_dates:
        return None
    if shape.count(step_count) > 1:  # Other vectors of that length may be spatial coordinates.
        arrays = {n: array for n, array in arrays.items() if n == name or len(array.shape) > 1}
    return _select_rows(arrays, step_count, 0 if shape[0] == step_count else -1)


def _match_last_axis(arrays: Arrays) -> LayoutKeys | None:
    """MATLAB's order: a column of labels is as long as the last axis of the samples' array."""
    shape = get_largest_array(arrays).shape
    has_labels = any(array.shape == (*shape[-1:], 1) for array in arrays.values())
    if len(shape) < 3 or shape[0] == shape[-1] or shape[-1] < 2 or not has_labels:
        return None
    return _select_rows(arrays, shape[-1], -1)


def _match_table_with_metadata(arrays: Arrays) -> LayoutKeys | None:
    """One table beside a metadata group, which in D4RL holds the weights of a network."""
    data = {name: array for name, array in arrays.items() if not name.startswith(_METADATA_GROUPS)}
    tables = heuristics.group_by_extent(Layout(), data)
    if len(data) == len(arrays) or not heuristics.is_one_table(tables, data, has_attributes=False):
        return None
    return _select_rows(data, get_largest_array(tables[0]).shape[0])
