"""Describes the contents of an input, for `shardmill inspect`."""

import contextlib
import math
from typing import Any

from shardmill import storage
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.input_formats.base import ArrayTree, Entry, LazyArray
from shardmill.input_formats.discovery import match_inputs, stat_input
from shardmill.input_formats.registry import identify_format, load_formats, open_format
from shardmill.input_formats.trees import InputHandle
from shardmill.sources.feature_arrays import FeatureArray, flatten_fields, open_attribute
from shardmill.sources.walking import join_path, sort_entries

Node = dict[str, Any]

_MAX_CHILDREN = 100
_MAX_NODES = 5000
_MAX_VALUES = 8
_MAX_CHARACTERS = 80


def describe_archive(path: str) -> Node:
    """Like `describe_file`. The children of the root are members, which have a `size`."""
    members = sorted(match_inputs(path), key=lambda info: storage.get_natural_sort_key(info.path))
    children = [
        {"name": info.path.removeprefix(f"{path}/"), "size": info.size}
        for info in members[:_MAX_CHILDREN]
    ]
    root = {"name": "", "count": len(members), "children": children}
    return {"path": path, "format": "archive", "size": storage.stat_file(path).size, "root": root}


def describe_file(path: str) -> Node | None:
    """A file's format, size and tree, ready for JSON. None if no format recognizes it.

    Each node has a `name` and some of: `children` and their `count`, `dtype`, `shape`, `chunks`,
    `filters`, `fields`, `link`, `attributes`, and the `problem` that keeps it from being read.
    """
    handle = InputHandle(stat_input(path), decode=True)
    with handle.cleanup:
        if not handle.info.exists or not (name := identify_format(handle)):
            return None
        spec = load_formats()[name]
        try:
            with contextlib.closing(open_format(spec, handle)) as tree:
                if spec.is_image:
                    tree.get_node("")
                root = _TreeDescriber(tree).describe_node("", Entry(""))
        except Invalid as error:
            if spec.has_weak_signature and not spec.has_suffix(path):
                return None
            raise ShardmillError(f"{path}: {error.detail}") from None
    return {"path": path, "format": name, "size": handle.info.size, "root": root}


class _TreeDescriber:
    def __init__(self, tree: ArrayTree) -> None:
        self._tree = tree
        self._group_paths: dict[object, str] = {}
        self._remaining_nodes = _MAX_NODES

    def describe_node(self, path: str, entry: Entry) -> Node:
        self._remaining_nodes -= 1
        node: Node = {"name": entry.name}
        target = entry.target if entry.target is not None else self._group_paths.get(entry.identity)
        try:
            array = self._tree.get_node(path)
            if target is not None:
                return node | {"link": f"/{target}"}
            if names := self._tree.list_attribute_names(path):
                node["attributes"] = {name: self._describe_attribute(path, name) for name in names}
            if array:
                return node | _describe_array(array, path or "data")
            if entry.identity:
                self._group_paths[entry.identity] = path
            entries = sort_entries(self._tree.list_entries(path))
        except Invalid as error:
            return node | {"problem": error.detail}
        # Natural order puts unnumbered names, such as `metadata`, at either end of numbered names.
        half = _MAX_CHILDREN // 2
        children = [
            self.describe_node(join_path(path, child.name), child)
            for child in [*entries[:half], *entries[half:][-half:]]
            if self._remaining_nodes > 0 or not path
        ]
        return node | {"count": len(entries), "children": children}

    def _describe_attribute(self, path: str, name: str) -> Any:
        """The value as JSON, truncated if it is long."""
        try:
            array = FeatureArray.from_array(open_attribute(self._tree, path, name), name)
            values = array.read_sample()
        except Invalid:
            return None
        if values.size > _MAX_VALUES:
            return f"{values.size:,} values"
        items = [_to_json_value(item) for item in values.ravel()]
        return items if values.shape else items[0]


def _describe_array(array: LazyArray, path: str) -> Node:
    node: Node = {"dtype": "compound", "shape": list(array.shape)}
    if array.chunk_shape and array.chunk_shape != array.shape:
        node["chunks"] = list(array.chunk_shape)
    if array.filters:
        node["filters"] = list(array.filters)
    if array.problem:
        node["problem"] = array.problem.detail
    if not array.dtype.names:
        return node | _describe_type(array, path)
    node["fields"] = [
        {"name": name, **_describe_type(field, name), "shape": list(field.shape)}
        for name, field in flatten_fields(array, "")
    ]
    return node


def _describe_type(array: LazyArray, path: str) -> Node:
    try:
        feature = FeatureArray.from_array(array, path)
    except Invalid as error:
        return {"dtype": array.dtype.name, "problem": error.detail}
    node: Node = {"dtype": f"ragged {feature.dtype}" if feature.is_ragged else feature.dtype}
    if enum := array.dtype.metadata and array.dtype.metadata.get("enum"):
        node["enum"] = {str(name): int(value) for name, value in enum.items()}
    return node


def _to_json_value(item: Any) -> Any:
    if isinstance(item, bytes):
        text = item.decode(errors="replace")
        return text if len(text) <= _MAX_CHARACTERS else text[:_MAX_CHARACTERS] + "..."
    if item.dtype.kind in "biu":
        return item.item()
    return float(str(item)) if item.dtype.kind == "f" and math.isfinite(item) else str(item)
