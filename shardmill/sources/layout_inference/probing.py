"""Each of a few files proposes a layout, if it is unambiguous, and the majority is selected."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid, ShardmillError, UsageError
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import LazyArray, conventions
from shardmill.input_formats.registry import is_documentation_file, is_media_path
from shardmill.sources.layout import Layout, Origin, Sample
from shardmill.sources.layout_inference import ambiguity, heuristics, value_types
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError, Choice
from shardmill.sources.layout_inference.class_directories import has_class_directories, with_classes
from shardmill.sources.layout_inference.common_layouts import LayoutKeys, match_common_layout
from shardmill.sources.layout_inference.feature_selection import CLASS_FEATURES, FeatureSelection
from shardmill.sources.layout_inference.heuristics import GroupPattern, list_sibling_scalars
from shardmill.sources.layout_inference.image_modes import resolve_image_modes
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.walking import TreeWalker, join_path, sample_evenly, sort_entries

PROBED_COUNT = 5
"""The number of files that are probed, and of locations in each."""

_MAX_FALLBACK_FILES = 64
_MAX_GROUP_ENTRIES = 48
_MAX_SCANNED_ARRAYS = 5000


class InferredLayout(NamedTuple):
    sample: Sample
    within: str | None
    features: dict[str, Origin]
    left_out: dict[str, str]
    axis: int = 0


def infer_layout(
    layout: Layout, files: Sequence[InputFile], requirements: value_types.FeatureRequirements
) -> InferredLayout:
    """Raises `AmbiguousLayoutError`, which lists the choices, if `files` allow several layouts."""
    files = [file for file in files if not is_documentation_file(file.path)] or files
    try:
        inferred, are_media = _probe_files(layout, files)
    except AmbiguousLayoutError as error:
        if not (common_keys := _find_common_layout(layout, files, error)):
            raise
        layout = layout.model_copy(update=common_keys)
        inferred, are_media = _probe_files(layout, files)
    features = inferred.features
    if are_media:  # Other files, such as annotations, define no class.
        files = [file for file in files if is_media_path(file.path)] or files
        known_classes = requirements.inherited.get("label", {}).get("classes", ())
        if layout.features is None and has_class_directories(layout, files, known_classes):
            features = features | CLASS_FEATURES
    features = value_types.inherit_value_types(layout, features, requirements.inherited)
    features = resolve_image_modes(layout, features, files)
    features = {name: with_classes(origin, layout, files) for name, origin in features.items()}
    keys = {"sample": inferred.sample, "within": inferred.within, "features": features}
    features = value_types.infer_value_types(layout.model_copy(update=keys), files, requirements)
    return inferred._replace(features=features, axis=layout.axis)


def _find_common_layout(
    layout: Layout, files: Sequence[InputFile], error: AmbiguousLayoutError
) -> LayoutKeys | None:
    """Applies the rules for common layouts to the first readable file, if no key preempts them."""
    if layout.features or layout.within or layout.tile or layout.axis:
        return None
    for file in sample_evenly(files, PROBED_COUNT):
        with OpenedInput(layout, file) as opened, contextlib.suppress(Invalid):
            keys = LayoutProbe(opened, len(files) > 1).match_common_layout(error)
            return keys if keys and layout.sample in (None, keys["sample"]) else None
    return None


def _probe_files(layout: Layout, files: Sequence[InputFile]) -> tuple[InferredLayout, bool]:
    """The majority layout of `PROBED_COUNT` readable files, and whether they are images."""
    proposals: list[InferredLayout | ShardmillError] = []
    read_errors = []
    are_media = False
    candidates = [*sample_evenly(files, PROBED_COUNT), *sample_evenly(files, _MAX_FALLBACK_FILES)]
    for file in dict.fromkeys(candidates):
        with OpenedInput(layout, file) as opened:
            try:
                proposals.append(LayoutProbe(opened, len(files) > 1).propose_layout())
                are_media = opened.get_format().is_media
            except AmbiguousLayoutError as error:
                problem = f"{file.key}: {error.problem}"
                proposals.append(AmbiguousLayoutError(problem, error.choices))
            except UsageError as error:
                proposals.append(UsageError(f"{file.key}: {error}"))
            except Invalid as error:
                read_errors.append(f"{file.key}: {error.detail}")
        if len(proposals) == PROBED_COUNT:
            break
    if not proposals:
        if layout.sample and isinstance(layout.features, dict):
            # The layout is complete, and partitioning reports each invalid file.
            return InferredLayout(layout.sample, layout.within, layout.features, {}), False
        raise ShardmillError("\n".join(read_errors[:10]) or "there are no input files.")
    majority = _select_majority(proposals)
    if majority.within != layout.within:
        layouts = (proposal for proposal in proposals if isinstance(proposal, InferredLayout))
        globs = [other.within or "" for other in layouts if other.features == majority.features]
        majority = majority._replace(within=heuristics.widen_glob(majority.within or "", globs))
    return majority, are_media


def _select_majority[T: (InferredLayout, FeatureSelection)](
    proposals: Sequence[T | ShardmillError],
) -> T:
    """The commonest result, or in a tie the one with more features. Raises if most are ambiguous."""
    results = [item for item in proposals if not isinstance(item, ShardmillError)]
    errors = [item for item in proposals if isinstance(item, ShardmillError)]
    ambiguities = [error for error in errors if isinstance(error, AmbiguousLayoutError)]
    if not results or len(ambiguities) > len(results):
        raise (ambiguities or errors)[0]
    keys = [(result.sample, frozenset(result.features)) for result in results]
    return results[keys.index(max(keys, key=lambda key: (keys.count(key), len(key[1]))))]


class LayoutProbe:
    def __init__(self, opened: OpenedInput, has_many_files: bool) -> None:
        self._opened, self._layout, self._has_many_files = opened, opened.layout, has_many_files
        self._tree = opened.get_tree()
        self._walker = TreeWalker(self._tree, _MAX_GROUP_ENTRIES)

    def propose_layout(self) -> InferredLayout:
        layout, within, pattern = self._layout, self._layout.within, None
        sample: Sample | None = "tile" if layout.tile else "row" if layout.axis else layout.sample
        if sample in ("file", "directory") and within:
            problem = "--within picks groups, so use it with --sample group, row or dataset."
            raise UsageError(problem)
        if sample in (None, "group") or (sample in ("row", "tile") and layout.features is None):
            pattern = self._find_group_pattern(sample)
        if sample == "group" and pattern:
            within = pattern.within
        elif sample == "group" and not within:
            raise UsageError("no group holds the features. Name the groups with --within.")
        elif sample is None:
            sample, within = self._infer_sample(pattern)
        elif pattern and pattern.is_numbered:
            features = ",".join(pattern.members[:3])
            choices = [
                Choice({"within": pattern.within}, f"each group has {sample}s of its own"),
                Choice({"features": features}, f"they are parts of each {sample}"),
            ]
            problem = f"groups like '{pattern.members[0]}' hold the same arrays."
            raise AmbiguousLayoutError(problem, choices)
        selection = self._select_features(sample, within)
        return InferredLayout(sample, within, selection.features, selection.left_out)

    def match_common_layout(self, error: AmbiguousLayoutError) -> LayoutKeys | None:
        """A rule that needs an option raises, with its choice before those of `error`."""
        if (
            (pattern := self._find_group_pattern(None))
            and pattern.is_conclusive
            and pattern.is_dominant
        ):
            return None
        if not (arrays := self._select_features(None, None).arrays):
            return None
        attribute_names = self._tree.list_attribute_names("")
        try:
            return match_common_layout(self._layout, arrays, attribute_names, self._has_many_files)
        except AmbiguousLayoutError as question:
            problem = f"{self._opened.file.key}: {question.problem}"
            raise AmbiguousLayoutError(problem, [*question.choices, *error.choices]) from None

    def _list_array_paths(self, root: str) -> list[str]:
        nodes = self._walker.iterate_arrays(root, root)
        return [path for path, _ in itertools.islice(nodes, _MAX_SCANNED_ARRAYS)]

    def _select_features(self, sample: Sample | None, within: str | None) -> FeatureSelection:
        """The majority selection of `PROBED_COUNT` locations."""
        if not (matches := self._walker.match_paths(within)):
            entries = sort_entries(self._tree.list_entries(""), 8)
            names = ", ".join(f"/{entry.name}" for entry in entries) or "no groups"
            raise UsageError(f"nothing matches --within '{within}'. The file holds: {names}.")
        locations = sample_evenly(matches, PROBED_COUNT)
        if sample == "dataset":
            locations = [path for group in locations for path in self._list_array_paths(group)]
        proposals: list[FeatureSelection | ShardmillError] = []
        for location in sample_evenly(locations, PROBED_COUNT):
            try:
                proposals.append(FeatureSelection(self._opened, location, sample))
            except ShardmillError as error:
                proposals.append(error)
        if not proposals:
            raise Invalid(RejectionReason.MISSING_KEY, "it holds no arrays.")
        return _select_majority(proposals)

    def _find_group_pattern(self, sample: Sample | None) -> GroupPattern | None:
        """The groups that may be samples, unless the layout already locates the samples."""
        within, features = self._layout.within, self._layout.features or ()
        if "*" in (within or "") or len(roots := TreeWalker(self._tree).match_paths(within)) != 1:
            return None
        root = roots[0]
        if isinstance(features, dict):
            features = tuple(origin.path if not origin.file else "" for origin in features.values())
        requested = [path.strip("/") for path in features if path]
        nodes = (self._walker.get_node_or_error(resolve_feature_path(root, p)) for p in requested)
        if features and (not requested or not all(isinstance(node, Invalid) for node in nodes)):
            return None
        paths = self._list_array_paths(root)
        pattern = heuristics.find_group_pattern(paths, requested, min_count=2)
        if sample == "group" and (requested or not within):
            pattern = pattern or heuristics.find_group_pattern(paths, requested, min_count=1)
        if pattern is None or root in pattern.members:
            return None
        if requested or (sample == "group" and not within):
            return pattern
        # A few small, nested groups do not determine the layout of the whole file.
        depth, inside_surplus = pattern.within.count("/"), 0
        for path in paths:
            if isinstance(node := self._walker.get_node_or_error(path), LazyArray):
                is_inside = "/".join(path.split("/")[:depth]) in pattern.members
                inside_surplus += node.size * node.dtype.itemsize * (1 if is_inside else -1)
        entries = sample_evenly(self._tree.list_entries(root), _MAX_GROUP_ENTRIES)
        siblings = (self._walker.get_node_or_error(join_path(root, e.name)) for e in entries)
        is_top_level = depth == 1 and not any(siblings)
        return pattern if inside_surplus > 0 or is_top_level else None

    def _infer_sample(self, pattern: GroupPattern | None) -> tuple[Sample, str | None]:
        """The values of `sample` and `within`."""
        layout, has_many_files = self._layout, self._has_many_files
        if self._opened.get_format().is_media:
            return "file", None
        within = pattern.within if pattern else layout.within
        selection = self._select_features(None, within)
        if not (arrays := selection.arrays):
            return ("group" if within else "file"), within
        problems = [array.stored.problem for array in arrays.values()]
        if all(problems) and problems[0]:
            raise problems[0]
        tables = heuristics.group_by_extent(layout, arrays)
        is_table = heuristics.is_one_table(tables, arrays, self._has_label_attributes(selection))
        if not selection.location or pattern or layout.within:
            is_grouped = pattern.is_conclusive if pattern else bool(within and "*" in within)
            is_array = self._opened.get_node(selection.location) is not None
            # A scalar in each of many files may be its label, and then its rows are not samples.
            is_labelled = is_table and has_many_files and list_sibling_scalars(arrays, tables[0])
            if is_table and not is_labelled and not pattern and (not is_grouped or is_array):
                return "row", within
            if is_grouped and not is_table:
                return ("dataset" if is_array else "group"), within
            # Arrays that share no length cannot be columns of one table.
            are_unrelated = not tables or (len(arrays) > 1 and max(map(len, tables)) == 1)
            if has_many_files and are_unrelated and not (within or heuristics.are_series(arrays)):
                return "file", None
        ungrouped_arrays = {} if pattern else arrays
        if pattern and not (pattern.is_conclusive and pattern.is_dominant):
            ungrouped = self._select_features(None, layout.within)
            ungrouped_arrays = ungrouped.arrays
            selection = selection if pattern.is_dominant else ungrouped
        choices = ambiguity.list_choices(layout, ungrouped_arrays, has_many_files, pattern, arrays)
        problem = ambiguity.format_ambiguity(selection.location, selection.arrays)
        raise AmbiguousLayoutError(problem, choices)

    def _has_label_attributes(self, selection: FeatureSelection) -> bool:
        """Whether the arrays have dimension scales, or attributes that could be sample labels."""
        names: set[str] = set()
        for name in list(selection.arrays)[:PROBED_COUNT]:
            origin = selection.features[name]
            path = resolve_feature_path(selection.location, origin.path)
            with contextlib.suppress(Invalid):
                names.update(self._opened.get_tree(origin.file).list_attribute_names(path))
        custom_names = itertools.filterfalse(conventions.is_internal_attribute, names)
        return "DIMENSION_LIST" in names or bool({*custom_names} - {*conventions.DESCRIPTIONS})
