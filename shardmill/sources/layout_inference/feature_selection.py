"""Selects the features of one location, and expands each into a single array or value."""

from shardmill.core.errors import Invalid, UsageError
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import NO_DATA, LazyArray
from shardmill.sources import patterns
from shardmill.sources.feature_arrays import LENGTHS, FeatureArray, flatten_fields
from shardmill.sources.grids import describe_uneven_edge
from shardmill.sources.layout import Origin, Sample
from shardmill.sources.layout_inference import ambiguity
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError, Choice
from shardmill.sources.layout_inference.heuristics import group_by_extent, list_sibling_scalars
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.walking import TreeWalker, join_path

MAX_FEATURES = 20_000
CLASS_FEATURES = {
    "label": Origin(part="folder", read_as="label"),
    "class_name": Origin(part="folder"),
}


class FeatureSelection:
    def __init__(self, opened: OpenedInput, location: str, sample: Sample | None) -> None:
        self._opened, self.location, self.sample = opened, location, sample
        self.features: dict[str, Origin] = {}
        self.arrays: dict[str, FeatureArray] = {}  # The features that could be opened as arrays.
        self.left_out: dict[str, str] = {}  # The reason for each omitted path.
        requested = opened.layout.features or {"": Origin()}
        if not isinstance(requested, dict):
            requested = {name.strip("/"): self._resolve_name(name) for name in requested}
        for name, origin in requested.items():
            if origin.dtype or origin.shape is not None:
                problem = f"feature '{name}' sets 'dtype' or 'shape', which are only for TFRecords."
                raise UsageError(f"{problem} Use a cast or reshape step.")
            if origin.is_array:
                self._add_arrays(name, origin)
            else:
                self.features[name] = origin
        if not self.features:
            reasons = " ".join(list(self.left_out.values())[:3])
            detail = f"'{location or '/'}' holds no array that can be read. {reasons}".strip()
            raise Invalid(RejectionReason.MISSING_KEY, detail)
        if sample in ("row", "tile"):
            self._drop_incompatible_arrays()
        self._add_derived_features()

    def _add_derived_features(self) -> None:
        """Adds ragged lengths, attributes and, unless it has another name, the tile extent."""
        layout, features = self._opened.layout, self.features
        for name, array in self.arrays.items():
            if array.is_ragged and len(array.shape) > (self.sample == "row"):
                update = {"path": join_path(features[name].path, LENGTHS)}
                features.setdefault(f"{name}/{LENGTHS}", features[name].model_copy(update=update))
        for attr in layout.attrs:
            path, _, name = attr.rpartition("@")
            key, origin = attr.replace("@", "/").strip("/"), Origin(path=path, attr=name)
            self._validate_exists(origin)
            if features.setdefault(key, origin) != origin:
                problem = f"'{key}' is an attribute and a feature. Name them apart in a recipe."
                raise UsageError(problem)
        name = patterns.TILE_EXTENT
        origins = [origin for origin in features.values() if origin.part == name]
        if origins and (not layout.tile or any(origin.read_as for origin in origins)):
            raise UsageError(f"the part '{name}' requires 'tile', and does not accept 'read_as'.")
        if layout.edge == "pad" and not origins:
            while name in features:
                name += "_"
            features[name] = Origin(part=patterns.TILE_EXTENT)

    def _resolve_name(self, name: str) -> Origin:
        """The origin of a listed feature: a path if it exists, or else a built-in name."""
        opened = self._opened
        parts = [*patterns.parse_parts(opened.layout.pattern or "")]
        parts += [patterns.TILE_EXTENT] if opened.layout.tile else []
        built_in = {part: Origin(part=part) for part in parts}
        if opened.get_node(self.location) is not None:
            built_in |= dict.fromkeys([opened.get_format().default_feature_name, "data"], Origin())
            built_in |= CLASS_FEATURES if not self.location else {}
        try:
            self._validate_exists(Origin(path=name))
        except UsageError:
            if name in built_in:
                return built_in[name]
            raise
        return Origin(path=name)

    def _validate_exists(self, origin: Origin) -> None:
        opened, path = self._opened, self.location
        try:
            (opened.open_array if origin.is_array else opened.read_constant)(origin, path)
        except Invalid as error:
            if error.reason != RejectionReason.MISSING_KEY:
                return
            tree = opened.get_tree()
            names = tree.list_attribute_names(path) if origin.attr else opened.list_names(path)
            kind = "attributes" if origin.attr else "contents"
            default = "none" if origin.attr else opened.get_format().default_feature_name
            listing = ", ".join(sorted(names)[:20]) or default
            raise UsageError(f"{error.detail} The {kind} of '{path or '/'}': {listing}.") from None

    def _add_arrays(self, name: str, origin: Origin) -> None:
        """Adds the array at `origin` or, for a group or a compound array, all arrays in it."""
        root = resolve_feature_path(self.location, origin.path)
        try:
            root_array = self._opened.get_node(root, origin.file)
        except Invalid:
            if not name:
                raise
            self.features[name] = origin  # Partitioning reports the error for each file.
            return
        descendants = TreeWalker(self._opened.get_tree(origin.file)).iterate_arrays(root, root)
        for path, node in [(root, root_array)] if root_array else descendants:
            fields = flatten_fields(node, path) if isinstance(node, LazyArray) else [(path, node)]
            for field_path, field in fields:
                suffix = field_path.removeprefix(root).strip("/")
                relative = join_path(origin.path.rstrip("/"), suffix) if suffix else origin.path
                key = join_path(name, suffix) if suffix else name
                key = key or self._opened.get_format().default_feature_name
                try:
                    if isinstance(field, Invalid):
                        raise field
                    self.arrays[key] = FeatureArray.from_array(field, relative or key)
                except Invalid as error:
                    if suffix and error.reason in NO_DATA:
                        self.left_out[relative] = error.detail
                        continue
                self.features[key] = origin.model_copy(update={"path": relative})
            if len(self.features) > MAX_FEATURES:
                problem = f"a sample would have over {MAX_FEATURES:,} features."
                choices = [
                    Choice({"sample": "dataset"}, "each array is a sample"),
                    Choice({"sample": "group"}, "each group is a sample"),
                    Choice({"features": "a,b"}, "only these arrays are kept"),
                ]
                raise AmbiguousLayoutError(problem, choices)

    def _drop_incompatible_arrays(self) -> None:
        """Keeps the one table that gives the rows or tiles, unless the layout names features."""
        layout, arrays, sample = self._opened.layout, self.arrays, self.sample
        if (
            layout.features is None and "X" in arrays
        ):  # AnnData's graphs have a column for each row.
            for name in [name for name in arrays if name.startswith("obsp/")]:
                del arrays[name]
                self.left_out[self.features.pop(name).path] = (
                    "it relates the samples to each other."
                )
        tables = group_by_extent(layout, arrays)
        if layout.features is None and arrays:
            if len(tables) != 1:
                subject = ambiguity.describe_arrays(arrays)
                if not (tables and (choices := ambiguity.list_row_choices(layout, arrays, {}))):
                    raise UsageError(f"none of {subject} has the axes for a {sample}.")
                problem = f"{subject} cannot all be cut into the same {sample}s."
                raise AmbiguousLayoutError(problem, choices)
            scalars = set(list_sibling_scalars(arrays, tables[0]) if sample == "row" else ())
            for name in [name for name in arrays if name not in tables[0] and name not in scalars]:
                reason = f"a single value. Name it in --features to repeat it in every {sample}."
                if arrays.pop(name).shape:
                    reason = f"its shape does not fit the {sample}s."
                self.left_out[self.features.pop(name).path] = reason
        if tables and layout.tile and layout.edge is None:
            shape = next(iter(tables[0].values())).shape[: len(layout.tile)]
            if edge_problem := describe_uneven_edge(layout, shape):
                raise UsageError(edge_problem)
