"""Infers the unit, code table and fill value of each feature, from a sample of the files."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid, UsageError
from shardmill.dataset.value_types import find_value_type_conflict
from shardmill.input_formats.base import ValueType
from shardmill.input_formats.time_units import find_common_units, is_time_point, parse_time_unit
from shardmill.sources.feature_arrays import open_attribute
from shardmill.sources.layout import Layout, Origin, Origins
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.value_types import get_value_type
from shardmill.sources.walking import TreeWalker, sample_evenly

_INITIAL_PROBED_COUNT = 5
_MAX_PROBED_COUNT = 64
"""The limit on files, and on groups in all files, once an array has a unit or a code table."""


class FeatureRequirements(NamedTuple):
    """What the rest of a recipe needs of the features, by their names in the source."""

    masked: frozenset[str] = frozenset()
    """Integers may be missing in these, since normalisation masks their fill value."""
    floats: frozenset[str] = frozenset()
    """These are cast to a float, so missing integers are read as NaN."""
    inherited: Mapping[str, Mapping[str, Any]] = {}
    """Keys of `Origin` that an earlier dataset has fixed."""


def inherit_value_types(
    layout: Layout, origins: Origins, inherited: Mapping[str, Mapping[str, Any]]
) -> dict[str, Origin]:
    """Fills in the unset keys of `origins` from those of an earlier dataset."""
    result = dict(origins)
    for name in origins.keys() & inherited.keys():
        origin, inherited_keys = origins[name], inherited[name]
        if not (origin.read_as == "label" if "classes" in inherited_keys else not origin.part):
            continue
        given_keys = origin.model_dump(exclude_defaults=True)
        if origin.image_mode or layout.image_mode or not layout.decodes_images(origin):
            inherited_keys = {k: v for k, v in inherited_keys.items() if "image" not in k}
        if key := find_value_type_conflict(inherited_keys, given_keys):
            raise UsageError(
                f"Feature '{name}' sets {key} to {given_keys.get(key)}, but the dataset that gives the "
                f"statistics has {inherited_keys.get(key)}. Remove the key, or make it equal."
            )
        is_strict = inherited_keys.get("strict_units", False) and "units" not in given_keys
        keys = {**inherited_keys, **given_keys, "strict_units": is_strict}
        result[name] = Origin.model_validate(keys)
    return result


def infer_value_types(
    layout: Layout, files: Sequence[InputFile], requirements: FeatureRequirements
) -> dict[str, Origin]:
    """The features of the resolved `layout`, with their unset keys filled in."""
    origins = {name: o for name, o in layout.origins.items() if not (o.part or o.read_as)}
    probed, is_complete = _probe_value_types(layout, origins, files, _INITIAL_PROBED_COUNT)
    if not is_complete and any(t.units or t.codes for t in itertools.chain(*probed.values())):
        probed, is_complete = _probe_value_types(layout, origins, files, _MAX_PROBED_COUNT)
    for name, value_types in probed.items():
        origin = origins[name]
        keys = _select_units(value_types, is_complete) if origin.units is None else {}
        if origin.units is not None and not origin.strict_units:
            keys["widen_times"] = parse_time_unit(origin.units, origin.calendar) is not None
            if origin.calendar is None and is_time_point(origin.units):
                keys["calendar"] = next((t.calendar for t in value_types if t.calendar), None)
        if origin.codes is None and (tables := [t.codes for t in value_types if t.codes]):
            keys["codes"] = _merge_code_tables(tables)
        accepts_default = name in requirements.floats or name in requirements.masked
        usable = (t for t in value_types if accepts_default or not t.is_default_fill)
        fill_value = next((t.fill_value for t in usable if t.fill_value is not None), None)
        if origin.fill_value is None and fill_value is not None:
            keys["fill_value"] = "nan" if name in requirements.floats else fill_value
        origins[name] = origin.model_copy(update=keys)
    return layout.origins | origins


def _probe_value_types(
    layout: Layout, origins: Origins, files: Sequence[InputFile], count: int
) -> tuple[dict[str, list[ValueType]], bool]:
    """The non-empty value types of some arrays of each feature, and whether no others exist."""
    value_types: dict[str, list[ValueType]] = {name: [] for name in origins}
    is_complete = len(files) <= count
    path_count = max(count // max(min(len(files), count), 1), 2)
    for file in sample_evenly(files, count):
        with OpenedInput(layout, file) as opened, contextlib.suppress(Invalid):
            walker = TreeWalker(opened.get_tree(), _MAX_PROBED_COUNT + 1)
            groups = walker.match_paths(layout.within)
            all_paths = (p for g in groups for p in walker.iterate_locations(g, g, layout.sample))
            paths = list(itertools.islice(all_paths, 4 * _MAX_PROBED_COUNT))
            is_complete &= len(paths) <= path_count
            for path, name in itertools.product(sample_evenly(paths, path_count), origins):
                with contextlib.suppress(Invalid):
                    if (value_type := _read_value_type(opened, origins[name], path)) != ValueType():
                        value_types[name].append(value_type)
    return value_types, is_complete


def _read_value_type(opened: OpenedInput, origin: Origin, location: str) -> ValueType:
    if origin.attr is None:
        return get_value_type(opened.open_array(origin, location).stored)
    path = resolve_feature_path(location, origin.path)
    stored = open_attribute(opened.get_tree(origin.file), path, origin.attr)
    return ValueType(codes=get_value_type(stored).codes)


def _select_units(value_types: Sequence[ValueType], has_all_arrays: bool) -> dict[str, Any]:
    counts = Counter((t.units, t.calendar) for t in value_types if t.units)
    if not counts:
        return {}
    units, calendar = counts.most_common(1)[0][0]
    majority = {"units": units, "calendar": calendar, "strict_units": True}
    parsed = {key: unit for key in counts if (unit := parse_time_unit(*key))}
    if not parsed or len(counts) == 1:
        return majority
    (units, calendar), first = max(parsed.items(), key=lambda item: counts[item[0]])
    convertible = [unit for unit in parsed.values() if unit.time_line == first.time_line]
    if all(unit[:2] == first[:2] for unit in convertible):
        return majority | {"units": units, "calendar": calendar}
    # A file that was not probed may have any epoch, so the step must resolve its time of day.
    max_step_seconds = None if has_all_arrays else Fraction(1)
    units = find_common_units([first, *convertible], max_step_seconds)
    return majority | {"units": units, "calendar": calendar, "widen_times": True}


def _merge_code_tables(tables: Sequence[Mapping[str, int]]) -> dict[str, int]:
    """The first table, and the other names under their own codes where those are free."""
    merged: dict[str, int] = {}
    used_codes: set[int] = set()
    for table in tables:
        for name, code in table.items():
            if name not in merged:
                merged[name] = max(used_codes) + 1 if code in used_codes else code
                used_codes.add(merged[name])
    return merged
