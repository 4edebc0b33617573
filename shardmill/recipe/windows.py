"""Compiles the keys of a recipe that depend on `sample: window`."""

from typing import Any

from shardmill.core.errors import UsageError
from shardmill.engine.job_spec import WindowOffsets
from shardmill.recipe.model import GROUP_LEVELS, Recipe
from shardmill.steps import Drop, Filter, Rename, Reshape, Slice, Transpose
from shardmill.steps.lineage import get_source_name
from shardmill.steps.normalization import Normalization


def get_window_split_keys(recipe: Recipe) -> dict[str, Any]:
    """Returns the keys that let `ArraySource` reject a window with rows in two splits."""
    values = dict(recipe.split_values)
    name = recipe.split_by if values else recipe.group_by
    if not (recipe.window and name) or (name in GROUP_LEVELS and not values):
        return {}
    return {"split_feature": get_source_name(recipe.steps, name), "splits_by_value": values}


def expand_normalizations(recipe: Recipe) -> tuple[Recipe, dict[str, WindowOffsets]]:
    """Applies `normalize` to all features of an array. Also returns `Normalizer.window_groups`."""
    windows, reindexed = dict(recipe.window), set[str]()
    for step in recipe.steps:
        if isinstance(step, Drop) and (window := windows.pop(step.feature, None)):
            windows |= {step.to: window} if isinstance(step, Rename) else {}
        elif isinstance(step, Slice | Transpose | Reshape) and step.feature in windows:
            is_inner_slice = isinstance(step, Slice) and step.index.startswith((":,", "...,"))
            is_inner_transpose = isinstance(step, Transpose) and step.axes[:1] == (0,)
            if not (is_inner_slice or is_inner_transpose):
                reindexed.add(windows[step.feature].source)
    has_functions = any(s.reads is None and not isinstance(s, Filter) for s in recipe.steps)
    normalize: dict[str, Normalization] = {}
    groups: dict[str, WindowOffsets] = {}
    for name, normalization in recipe.normalize.items():
        source = windows[name].source if name in windows else name
        group = {feature: w.offsets for feature, w in windows.items() if w.source == source}
        for feature in group or [name]:
            if normalize.setdefault(feature, normalization) != normalization:
                raise UsageError(f"normalize: the windows of '{source}' need equal settings.")
        keeps_offsets = normalization.per_element or 0 in normalization.axis
        if group and not (has_functions or keeps_offsets or source in reindexed):
            groups[min(group)] = group
        elif len(group) > 1:
            raise UsageError(
                f"normalize: {' and '.join(group)} share the statistics of the rows of '{source}', "
                "which rules out per_element, axis 0, a Map and steps that change axis 0. For "
                "separate statistics, list the array under a second name in 'features'."
            )
    return recipe.model_copy(update={"normalize": normalize}), groups
