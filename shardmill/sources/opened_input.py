"""An input file with its companions, each opened when a feature first needs it."""

import codecs
import contextlib
import functools
import math
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Self, cast

import numpy as np

from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid, UsageError, format_suggestion
from shardmill.core.features import Array, format_values
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import ArrayTree, LazyArray
from shardmill.input_formats.discovery import stat_input
from shardmill.input_formats.registry import FormatSpec, open_input
from shardmill.input_formats.trees import SingleArrayTree
from shardmill.sources import patterns
from shardmill.sources.feature_arrays import FeatureArray, get_field, open_attribute
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.value_types import convert_values

if TYPE_CHECKING:
    from shardmill.input_formats.image.file import EncodedImage

_MAX_CACHED_TABLES = 64


def resolve_feature_path(location: str, path: str) -> str:
    """Resolves a feature's `path` relative to the sample's `location`."""
    if "{split}" in path:
        path = patterns.fill_split(path, location)
    if not location or path.startswith("/"):
        return path.strip("/")
    return f"{location}/{path}".rstrip("/")


class OpenedInput:
    """Use it in a `with` block, on one thread."""

    def __init__(self, layout: Layout, file: InputFile) -> None:
        self.layout, self.file = layout, file
        self._trees: dict[str | None, tuple[FormatSpec, ArrayTree]] = {}
        self._tables: dict[tuple[str | None, str], LazyArray] = {}
        self._lists: dict[str, set[bytes]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._tables.clear()
        while self._trees:
            _, (_, tree) = self._trees.popitem()
            tree.close()

    @functools.cached_property
    def _match(self) -> patterns.Match:
        if match := patterns.match_pattern(self.layout.pattern, self.file.path):
            return match
        detail = f"the path does not end in '{self.layout.pattern}'."
        raise Invalid(RejectionReason.WRONG_NAME, detail)

    def get_file_info(self, template: str | None) -> FileInfo:
        if template is None:
            return self.file.info
        if self.file.companions:
            return self.file.companions[self.layout.list_companion_templates().index(template)]
        return stat_input(self._match.fill_template(template))

    def get_tree(self, template: str | None = None) -> ArrayTree:
        return self._open_input(template)[1]

    def get_format(self, template: str | None = None) -> FormatSpec:
        return self._open_input(template)[0]

    def _open_input(self, template: str | None) -> tuple[FormatSpec, ArrayTree]:
        if template not in self._trees:
            info = self.get_file_info(template)
            if template and not info.exists:
                raise Invalid(RejectionReason.MISSING_COMPANION, "this companion does not exist.")
            layout, spec = self.layout, None
            if layout.reader and _get_suffix(info.path) == _get_suffix(self.file.path):
                spec = FormatSpec("reader", layout.reader)
            self._trees[template] = open_input(
                info, layout.decode, layout, spec=spec, is_companion=template is not None
            )
        return self._trees[template]

    def get_image(self, template: str | None) -> "EncodedImage | None":
        """The tree, if the file is an image."""
        format_spec, tree = self._open_input(template)
        return cast("EncodedImage", tree) if format_spec.is_image else None

    def get_node(
        self, path: str, template: str | None = None, origin: Origin | None = None
    ) -> LazyArray | None:
        """Like `ArrayTree.get_node`, but `path` may continue into the fields of a compound array."""
        if table := self._tables.get((template, path)):
            return table
        if not path and (image := self.get_image(template)):
            if origin is None:  # A feature that decodes the image determines the tiles.
                origins = self.layout.origins.values()
                origin = next((o for o in origins if o.file == template and o.image_mode), Origin())
            if not self.layout.decodes_images(origin):
                return image.describe_bytes()
            mode = origin.image_mode or self.layout.image_mode
            is_given = mode is not None and not origin.image_mode_inferred
            return image.describe_pixels(mode, origin.image_dtype, lossless=not is_given)
        try:
            node = self.get_tree(template).get_node(path)
        except Invalid as error:
            parent_path, _, name = path.rpartition("/")
            may_be_field = path and error.reason == RejectionReason.MISSING_KEY
            if not (may_be_field and (parent := self.get_node(parent_path, template))):
                raise
            node = get_field(parent, name, path)
        if node and node.dtype.names:
            if len(self._tables) > _MAX_CACHED_TABLES:
                self._tables.clear()
            read_region = functools.lru_cache(maxsize=1)(node.read_region)  # Fields share one read.
            node = self._tables[template, path] = replace(node, read_region=read_region)
        return node

    def list_names(self, path: str, template: str | None = None) -> Sequence[str]:
        """The children of a group, or the fields of an array."""
        if not (array := self._tables.get((template, path))):
            try:
                return [entry.name for entry in self.get_tree(template).list_entries(path)]
            except Invalid:
                if not (array := self.get_node(path, template)):
                    raise
        return array.dtype.names or ()

    def open_array(self, origin: Origin, location: str) -> FeatureArray:
        path = resolve_feature_path(location, origin.path)
        try:
            if path in ("data", "image"):  # The names of the array in a single-array input.
                format_spec, tree = self._open_input(origin.file)
                path = "" if format_spec.is_image or isinstance(tree, SingleArrayTree) else path
            if array := self.get_node(path, origin.file, origin):
                return FeatureArray.from_array(array, path or "data")
            raise Invalid(RejectionReason.WRONG_SHAPE, f"'{path or '/'}' is a group, not an array.")
        except Invalid as error:
            raise self.annotate_error(error, origin, path) from None

    def read_constant(self, origin: Origin, location: str) -> Array:
        """The value of an attribute, a part of the path or a text companion."""
        if self.layout.is_sample_index(origin):  # `ArraySource.read` sets the value of each sample.
            if patterns.INDEX not in self.layout.list_parts():
                raise UsageError("The part 'index' needs 'sample: row' or 'sample: tile'.")
            return np.zeros(len(self.layout.tile) if self.layout.tile else (), np.int64)
        if origin.part:
            text = (patterns.get_location_parts(location) | self._match.parts)[origin.part]
            is_number = patterns.parse_parts(self.layout.pattern or "").get(origin.part)
            if origin.listed_in:
                text = self._find_list_name(origin, location, text)
            elif is_number and origin.read_as in (None, "number"):
                return np.array(int(text), np.int64)
            return _apply_read_as(np.array(text.encode(errors="surrogateescape"), object), origin)
        if origin.attr is None:
            content = self.open_array(origin, "").read_sample()
            if content.shape or content.dtype != object:
                detail = "'read_as' needs a text file. Cast an array with a step."
                raise self.annotate_error(Invalid(RejectionReason.WRONG_DTYPE, detail), origin)
            stripped = content.item().removeprefix(codecs.BOM_UTF8).strip()
            return _apply_read_as(np.array(stripped, object), origin)
        path, name = resolve_feature_path(location, origin.path), origin.attr
        try:
            stored = open_attribute(self.get_tree(origin.file), path, name)
            if "enum" in (stored.dtype.metadata or ()) and not origin.read_as:
                stored = convert_values(stored, origin, name)
            return _apply_read_as(FeatureArray.from_array(stored, name).read_sample(), origin)
        except Invalid as error:
            raise self.annotate_error(error, origin, path) from None

    def _find_list_name(self, origin: Origin, location: str, text: str) -> str:
        """The name of the array in `origin.listed_in` that holds `text`, or an empty string."""
        paths = [resolve_feature_path(location, path) for path in origin.listed_in]
        for path in (path for path in paths if path not in self._lists):
            values = self.open_array(Origin(path=path), "").read_sample()
            self._lists[path] = set(format_values(values.ravel(), f"listed_in '{path}'"))
        matches = [
            path for path in paths if text.encode(errors="surrogateescape") in self._lists[path]
        ]
        if len(matches) > 1:
            detail = (
                f"'{text}' is listed in {' and '.join(matches)}. Name disjoint lists in listed_in."
            )
            raise Invalid(RejectionReason.UNKNOWN_SPLIT, detail)
        return posixpath.basename(matches[0]) if matches else ""

    def annotate_error(self, error: Invalid, origin: Origin, path: str | None = None) -> Invalid:
        """Names the companion, which a sample's key does not, and suggests a fix for `path`."""
        detail = error.detail
        if path is not None and error.reason == RejectionReason.MISSING_KEY:
            parent, _, name = path.rpartition("/")
            with contextlib.suppress(Invalid):
                if origin.attr:
                    names = self.get_tree(origin.file).list_attribute_names(path)
                    detail += format_suggestion(origin.attr, names)
                else:
                    detail += format_suggestion(name, self.list_names(parent, origin.file)[:1000])
        if origin.file is not None:
            companion = self.get_file_info(origin.file).path
            detail = f"{companion.removeprefix(self._match.base_directory).lstrip('/')}: {detail}"
        return error if detail == error.detail else Invalid(error.reason, detail)


def _get_suffix(path: str) -> str:
    return posixpath.splitext(path)[1].lower()


def _apply_read_as(value: Array, origin: Origin) -> Array:
    if origin.read_as is None:
        return value
    items = value.ravel().tolist()
    if origin.read_as == "number":
        return np.array([parse_number(item) for item in items], np.float64).reshape(value.shape)
    texts = [item if isinstance(item, bytes) else str(item).encode() for item in items]
    if origin.read_as == "text":
        return np.array(texts, object).reshape(value.shape)
    labels = _index_classes(origin.classes or ())
    for text in texts:
        if text not in labels:
            detail = f"'{text.decode(errors='replace')}' is none of the {len(labels)} classes. "
            detail += "List them as the feature's 'classes' in a recipe, with this one at the end."
            raise Invalid(RejectionReason.UNKNOWN_CLASS, detail)
    return np.array([labels[text] for text in texts], np.int64).reshape(value.shape)


@functools.lru_cache(maxsize=16)
def _index_classes(classes: tuple[str, ...]) -> dict[bytes, int]:
    return {name.encode(errors="surrogateescape"): label for label, name in enumerate(classes)}


def parse_number(item: bytes | float) -> float:
    try:
        return float(item)
    except (ValueError, TypeError):
        return math.nan
