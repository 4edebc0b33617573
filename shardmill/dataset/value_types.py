"""The classes, units and other value types of features, from the recipe in a manifest."""

import operator
from collections.abc import Mapping
from typing import Any

from shardmill.dataset.manifest import Manifest

_UNIT_KEYS = "units", "calendar", "strict_units", "widen_times"
_IMAGE_KEYS = "image_mode", "image_mode_inferred", "image_dtype"
VALUE_TYPE_KEYS = "classes", "codes", *_UNIT_KEYS, "fill_value", *_IMAGE_KEYS

ValueTypes = dict[str, dict[str, Any]]
"""For each feature that has any, its values for `VALUE_TYPE_KEYS`."""


def get_recorded_origins(manifest: Manifest) -> dict[str, dict[str, Any]]:
    """The keys of each feature of the inputs and of a joined table, before the steps."""
    origins = manifest.recipe.get("features")
    return {
        **(origins if isinstance(origins, dict) else {}),
        **manifest.recipe.get("joined_features", {}),
    }


def get_value_types(manifest: Manifest) -> ValueTypes:
    """Keyed by the feature names after any `rename` steps."""
    value_types = {
        name: {key: origin[key] for key in VALUE_TYPE_KEYS if key in origin}
        for name, origin in get_recorded_origins(manifest).items()
    }
    value_types |= manifest.recipe.get("source", {}).get("examples", {}).get("value_types", {})
    for step in manifest.recipe.get("steps", ()):
        for old_name, new_name in step.get("rename", {}).items():
            value_types[new_name] = value_types.pop(old_name, {})
    return {name: keys for name, keys in value_types.items() if keys and name in manifest.features}


def find_value_type_conflict(first: Mapping[str, Any], second: Mapping[str, Any]) -> str | None:
    """The key under which one number would have two meanings, if there is one.

    A key that only one side has is no conflict, and nor are classes that are added at the end.
    """
    if len({side["image_mode"] == "index" for side in (first, second) if "image_mode" in side}) > 1:
        return "image_mode"
    for key in ("units", "fill_value"):
        if key in first and key in second and first[key] != second[key]:
            return key
    calendars = {side.get("calendar", "standard") for side in (first, second)}
    is_gregorian = calendars <= {"standard", "gregorian", "proleptic_gregorian"}
    if "units" in first and "units" in second and len(calendars) > 1 and not is_gregorian:
        return "calendar"
    if any(map(operator.ne, first.get("classes", ()), second.get("classes", ()))):
        return "classes"
    pairs = {*first.get("codes", {}).items(), *second.get("codes", {}).items()}
    if any(len(set(column)) < len(pairs) for column in zip(*pairs, strict=True)):
        return "codes"
    return None


def merge_value_types(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The value type that covers two that have no conflict."""
    merged = {**second, **first}
    if "classes" in merged:
        merged["classes"] = max(first.get("classes", ()), second.get("classes", ()), key=len)
    if "codes" in merged:
        merged["codes"] = first.get("codes", {}) | second.get("codes", {})
    return merged
