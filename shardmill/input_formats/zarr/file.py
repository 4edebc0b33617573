"""The `ArrayTree` of a Zarr store, with the conventions of xarray and AnnData."""

import base64
import json
import posixpath
import struct
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, override

import numpy as np

from shardmill import storage
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.input_formats import cf
from shardmill.input_formats.base import (
    ArrayTree,
    LazyArray,
    ValueType,
    create_corruption_error,
    create_missing_key_error,
    get_full_region,
)
from shardmill.input_formats.built_in import ZARR_MARKERS
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.libraries import translate_errors
from shardmill.input_formats.members import DirectoryMembers
from shardmill.input_formats.sparse_tree import SparseTree
from shardmill.input_formats.trees import (
    BaseTree,
    InputHandle,
    SingleArrayTree,
    convert_attribute_value,
    index_groups,
)
from shardmill.input_formats.zarr.arrays import ZarrArray
from shardmill.input_formats.zarr.codecs import ArrayMetadata
from shardmill.input_formats.zarr.stores import Store, ZipStore

_METADATA_NAMES = (*ZARR_MARKERS, ".zattrs")
_MAX_CACHED_NODES = 1024


class _Hierarchy:
    """What the names in a store show."""

    def __init__(self, store: Store) -> None:
        paths = map(posixpath.split, store.names)
        self.paths = {"", *(directory for directory, name in paths if name in _METADATA_NAMES)}
        self.groups = index_groups(self.paths)
        self.key_counts, self.stored_bytes = Counter[str](), Counter[str]()
        for key in store.names:
            path, _, name = key.rpartition("/")
            if name[0].isdigit() or name.partition(".")[0] == "c":
                while path not in self.paths:
                    path = path.rpartition("/")[0]
                self.key_counts[path] += 1
                self.stored_bytes[path] += store.get_size(key)


class _Node(NamedTuple):
    attributes: dict[str, Array]
    document: dict[str, Any] | None
    """None for a group."""


_hierarchy_cache: BoundedCache[FileInfo, _Hierarchy] = BoundedCache(16)
_node_cache: BoundedCache[tuple[FileInfo, str], _Node] = BoundedCache(_MAX_CACHED_NODES)
_metadata_cache: BoundedCache[str, ArrayMetadata] = BoundedCache(_MAX_CACHED_NODES)


class _ZarrTree(BaseTree):
    def __init__(self, handle: InputHandle) -> None:
        super().__init__(handle)
        self._input = handle
        self._store: Store = ZipStore(handle) if handle.header else DirectoryMembers(handle.info)
        self._hierarchy = _hierarchy_cache.get_or_compute(
            handle.info, lambda: _Hierarchy(self._store)
        )
        self._groups = self._hierarchy.groups

    @override
    def get_attributes(self, path: str) -> Mapping[str, Array]:
        return self._load_node(path).attributes

    def get_node(self, path: str) -> LazyArray | None:
        attributes, document = self._load_node(path)
        if document is None:
            return None
        with translate_errors(f"the metadata of '{path or 'data'}'"):
            metadata = _metadata_cache.get_or_compute(
                repr(document), lambda: ArrayMetadata(path or "data", document)
            )
            thread_count = storage.get_io_profile(self._input.info.path).thread_count
            array = ZarrArray(self._store, path, metadata, thread_count).describe_array(
                self._hierarchy.key_counts[path],
                self._hierarchy.stored_bytes[path],
                self._input.cleanup,
            )
        if array.dtype.kind == "i" and (codes := self._read_categories(path, attributes)):
            return replace(array, value_type=ValueType(codes=codes))
        has_dimensions = cf.DIMENSIONS in attributes
        if has_dimensions and document["zarr_format"] == 2:
            attributes = (
                _get_xarray_fill_value(attributes, metadata.declared_fill_value) | attributes
            )
        if has_dimensions and array.shape[-1:] == (2,) and "units" not in attributes:
            group, name = posixpath.split(path)
            paths = (posixpath.join(group, entry.name) for entry in self.list_entries(group))
            attributes = cf.find_inherited_units(name, map(self.get_attributes, paths)) | attributes
        dialect = cf.Dialect(has_default_fill=False, has_packing=has_dimensions)
        return cf.decode_array(array, attributes, dialect, self._input.decode is not False)

    def _read_categories(self, path: str, attributes: Mapping[str, Array]) -> dict[str, int] | None:
        """The code table of an AnnData categorical. Before 0.8, an attribute names its array."""
        group, name = posixpath.split(path)
        relative_path = cf.get_text(attributes, "categories")
        if (
            name == "codes"
            and cf.get_text(self.get_attributes(group), "encoding-type") == "categorical"
        ):
            relative_path = "categories"
        table_path = posixpath.join(group, relative_path)
        if not relative_path.endswith(("categories", f"__categories/{name}")) or table_path == path:
            return None
        if table_path not in self._hierarchy.paths or not (table := self.get_node(table_path)):
            return None
        names = table.read_region(get_full_region(table.shape)).ravel().tolist()
        texts = (n.decode(errors="replace") if isinstance(n, bytes) else str(n) for n in names)
        return {text: code for code, text in enumerate(texts)}

    def _load_node(self, path: str) -> _Node:
        if path not in self._hierarchy.paths and path not in self._groups:
            raise create_missing_key_error(path)
        return _node_cache.get_or_compute((self._input.info, path), lambda: self._read_node(path))

    def _read_node(self, path: str) -> _Node:
        if (document := self._read_json(path, "zarr.json")) is not None:
            attributes, is_array = (
                document.pop("attributes", None),
                document.get("node_type") != "group",
            )
            dimensions = document.get("dimension_names")
        else:
            document, attributes = (
                self._read_json(path, ".zarray"),
                self._read_json(path, ".zattrs"),
            )
            is_array, dimensions = document is not None, (attributes or {}).get("_ARRAY_DIMENSIONS")
        if not is_array and self._hierarchy.key_counts[path] and not self._is_group(path, document):
            raise create_corruption_error(f"'{path}' has chunks, but its .zarray file is missing.")
        with translate_errors(f"the attributes of '{path or '/'}'"):
            attributes = dict(attributes or {})
            if dimensions is not None:
                attributes[cf.DIMENSIONS] = dimensions
                if isinstance(text := attributes.get("_FillValue"), str) and text.endswith("="):
                    attributes["_FillValue"] = _decode_float(text)
            values = {name: _convert_json(value) for name, value in attributes.items()}
        return _Node(values, document if is_array else None)

    def _is_group(self, path: str, document: dict[str, Any] | None) -> bool:
        return document is not None or posixpath.join(path, ".zgroup") in self._store.names

    def _read_json(self, path: str, name: str) -> dict[str, Any] | None:
        if (key := posixpath.join(path, name)) not in self._store.names:
            return None
        data = bytes(self._store.read_member(key))
        with translate_errors(f"'{key}'"):
            return dict(json.loads(data))


def open_zarr(handle: InputHandle) -> ArrayTree:
    tree = _ZarrTree(handle)
    if array := tree.get_node(""):
        return SingleArrayTree(handle, array, tree.get_attributes(""))
    return SparseTree(tree, handle.info)


def _get_xarray_fill_value(attributes: Mapping[str, Array], fill_value: Any) -> dict[str, Array]:
    """In Zarr 2, xarray stores `_FillValue` as `fill_value`. Zero is also zarr's default for it."""
    is_packed = "scale_factor" in attributes or "add_offset" in attributes
    is_declared = fill_value is not None and (is_packed or bool(fill_value))
    return {"_FillValue": np.asarray(fill_value)} if is_declared else {}


def _decode_float(text: str) -> float | str:
    """In Zarr 3, xarray writes a float `_FillValue` in Base64."""
    data = base64.b64decode(text)
    return struct.unpack("<d", data)[0] if len(data) == 8 else text


def _convert_json(value: Any) -> Array:
    """A number, a string or a regular list of them is an array. Any other value is JSON text."""
    items = np.array(value, object).ravel().tolist() if isinstance(value, list) else [value]
    types = set(map(type, items))
    is_array = types <= {str} or (types <= {bool, int, float} and np.array(items).dtype != object)
    return convert_attribute_value(value if is_array else json.dumps(value))
