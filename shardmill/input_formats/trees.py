"""The handle that a format receives, and ready-made trees for it to return."""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, BinaryIO, Self, override

import numpy as np

from shardmill import storage
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import Entry, LazyArray, Region, create_missing_key_error
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.options import DEFAULT_OPTIONS, TableOptions

HEADER_BYTES = 512

_DOCUMENTATION_NAME = re.compile(r"(.*\.)?(txt|md|rst|json|ya?ml|csv|log|db|ini|py)|readme|license")


class InputHandle:
    """A file or directory on any store. Closing its tree releases all that `cleanup` holds."""

    def __init__(
        self, info: FileInfo, decode: bool | None = None, options: TableOptions = DEFAULT_OPTIONS
    ) -> None:
        self.info, self.decode, self.options, self.cleanup = info, decode, options, ExitStack()
        self._content: ByteSource | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @functools.cached_property
    def header(self) -> bytes | None:
        """The first `HEADER_BYTES` of a file. None for a directory."""
        try:
            return self.content.read_at(0, HEADER_BYTES)
        except (IsADirectoryError, FileNotFoundError):
            if not storage.is_directory(self.info.path):
                raise
            return None

    @property
    def content(self) -> ByteSource:
        """The file's bytes, for ranged reads."""
        if self._content is None:
            reader = self.cleanup.enter_context(storage.open_ranges(self.info.path))
            self._content = ByteSource.from_reader(reader, self.info)
        return self._content

    def close(self) -> None:
        """The next use of `content` opens the file again."""
        self._content = None
        self.cleanup.close()

    def open_stream(self) -> BinaryIO:
        return self.cleanup.enter_context(storage.open_read(self.info.path))

    def read_member(self, name: str) -> bytes:
        """Reads the file `name` of a directory input."""
        try:
            return storage.read_bytes(storage.join_path(self.info.path, name))
        except FileNotFoundError:
            raise Invalid(RejectionReason.MISSING_DATA, f"there is no member '{name}'.") from None


class BaseTree:
    """The defaults of an `ArrayTree` without links. `attributes` belong to the root."""

    def __init__(self, handle: InputHandle, attributes: Mapping[str, Any] | None = None) -> None:
        self.close, self._attributes = handle.cleanup.close, attributes or {}
        self._groups: Mapping[str, Collection[Entry]] = {}

    def list_entries(self, path: str) -> list[Entry]:
        return list(self._groups.get(path, ()))

    def create_address_lookup(self, path: str, arrays: Sequence[str]) -> None:
        return None

    def get_linked_files(self) -> list[FileInfo]:
        return []

    def get_attributes(self, path: str) -> Mapping[str, Any]:
        """Numbers and strings, or functions that return them."""
        return {} if path else self._attributes

    def list_attribute_names(self, path: str) -> list[str]:
        return list(self.get_attributes(path))

    def read_attribute(self, path: str, name: str) -> Array:
        if (value := self.get_attributes(path).get(name)) is None:
            detail = f"there is no attribute '{name}' on '{path or '/'}'."
            raise Invalid(RejectionReason.MISSING_KEY, detail)
        return convert_attribute_value(value() if callable(value) else value)


class SingleArrayTree(BaseTree):
    """An input that is one unnamed array."""

    def __init__(
        self, handle: InputHandle, array: LazyArray, attributes: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(handle, attributes)
        self._array = array

    @override
    def get_attributes(self, path: str) -> Mapping[str, Any]:
        return self._attributes if path in ("", "data", "image") else {}

    def get_node(self, path: str) -> LazyArray:
        if path:
            raise create_missing_key_error(path)
        return self._array


class MappingTree(BaseTree):
    """An input of named arrays. A slash in a name separates groups."""

    def __init__(
        self,
        handle: InputHandle,
        arrays: Mapping[str, LazyArray],
        attributes: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(handle, attributes)
        self._arrays, self._groups = arrays, index_groups(arrays)

    def get_node(self, path: str) -> LazyArray | None:
        if path in self._groups:
            return None
        if path not in self._arrays:
            raise create_missing_key_error(path)
        return self._arrays[path]


def open_bytes(handle: InputHandle) -> SingleArrayTree:
    """A file of no known format, as one string."""
    file = handle.content

    def read_region(_: Region) -> Array:
        return np.array(file.read_exactly(0, file.size), object)

    return SingleArrayTree(handle, LazyArray((), np.dtype(object), read_region, nbytes=file.size))


def convert_attribute_value(value: Any) -> Array:
    values = np.asarray(value)
    if values.dtype.kind == "U":
        return np.array(np.strings.encode(values, errors="backslashreplace"), object)
    return values


def index_groups(array_paths: Collection[str]) -> dict[str, set[Entry]]:
    """The entries of each group that `array_paths` imply."""
    groups: dict[str, set[Entry]] = {"": set()}
    for path in array_paths:
        while path:
            path, _, name = path.rpartition("/")
            groups.setdefault(path, set()).update([Entry(name)] if name else [])
    return groups


def has_documentation_name(path: str) -> bool:
    return bool(_DOCUMENTATION_NAME.fullmatch(path.rpartition("/")[2].lower()))
