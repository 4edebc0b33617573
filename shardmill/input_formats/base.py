"""The interface of an opened input: a tree of lazy arrays with attributes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason

Shape = tuple[int, ...]
Region = tuple[slice, ...]
"""A slice for every axis, each with a start and a stop inside the array."""

HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"

MAX_DEPTH = 64
"""The maximum nesting of groups, and the maximum length of a chain of links."""

NO_DATA = (RejectionReason.UNSUPPORTED_DATA, RejectionReason.DANGLING_LINK)
"""An array that fails for one of these reasons is omitted with a note, unless selected by name."""


class Deflated(NamedTuple):
    """An array that is a single chunk: `size` bytes at `offset` inflate to its `nbytes`."""

    offset: int
    size: int
    nbytes: int
    shuffled: int
    """The size of an element if their bytes are shuffled, else 0."""


Address = int | Deflated
"""The offset of an array's C-order values, for reading them without the format's library."""


class ValueType(NamedTuple):
    """The interpretation of an array's values, beyond their dtype."""

    units: str | None = None
    calendar: str | None = None
    codes: dict[str, int] | None = None
    """The code of each name, for an enum or CF flags."""
    fill_value: int | None = None
    """The integer that stands for a missing element. Floats use NaN."""
    is_default_fill: bool = False
    """Whether `fill_value` is the format's default, which the array does not declare."""


class StorageReference(NamedTuple):
    """Stored values that an array reaches indirectly, or that have another name as well."""

    file: FileInfo
    path: str
    """The dataset's path in `file` by hard links alone; "" for raw external storage."""
    address: int
    """The address of the dataset's object header, equal for all of its names; 0 for raw storage."""
    bounds: tuple[tuple[int, int, int], ...] | None = None
    """Start, stop and step of the selection on each axis (bytes for raw storage). None is all."""


@dataclass(slots=True)
class LazyArray:
    """An array in an open input, whose values are read on demand."""

    shape: Shape
    dtype: np.dtype[Any]
    read_region: Callable[[Region], Array]
    """Callers pass regions in ascending order, so that a shared chunk is inflated once."""
    chunk_shape: Shape | None = None
    """The shape of the blocks that can only be decoded whole, if there are any."""
    problem: Invalid | None = None
    """Why the values cannot be read."""
    nbytes: int | None = None
    """The size of an array of strings, where the file states it."""
    heap_sizes: "LazyArray | None" = None
    """For each element, the bytes of its variable-length parts, which reading it loads too."""
    is_rotated: bool = False
    """Whether an EXIF orientation has swapped the height and the width."""
    value_type: ValueType = ValueType()  # noqa: RUF009
    filters: tuple[str, ...] = ()
    """The names of its compression and other filters."""
    address: Address | None = None
    """The location of the values in the opened file."""
    read_single: Callable[[], Array] | None = None
    """Reads all of a float64 array, as float32 if the values fit and that saves a copy."""
    references: tuple[StorageReference, ...] = ()
    """Empty if the array has one name and lies in the opened file."""
    notes: tuple[Note, ...] = ()
    """Reported in the run's summary."""

    @classmethod
    def from_values(cls, values: Array) -> "LazyArray":
        return cls(values.shape, values.dtype, lambda region: values[region or ...])

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def derive_array(self, read_region: Callable[[Region], Array], **changes: Any) -> "LazyArray":
        """A copy with other values, and so without the direct paths to the stored ones."""
        return replace(self, read_region=read_region, address=None, read_single=None, **changes)

    def reverse_axes(self) -> "LazyArray":
        return self.derive_array(
            lambda region: self.read_region(region[::-1]).T,
            heap_sizes=self.heap_sizes and self.heap_sizes.reverse_axes(),
            shape=self.shape[::-1],
            chunk_shape=self.chunk_shape and self.chunk_shape[::-1],
        )

    def map_values(self, dtype: np.dtype[Any], function: Callable[[Array], Array]) -> "LazyArray":
        """Applies an elementwise `function`, whose result has `dtype`."""
        return self.derive_array(lambda region: function(self.read_region(region)), dtype=dtype)


class Entry(NamedTuple):
    """A name in a group."""

    name: str
    target: str | None = None
    """The path in the same file that a soft link stands for."""
    identity: object = None
    """Equal for two names of one object."""


AddressLookup = Callable[[str], list[int] | None]
"""Maps a group's path to its arrays' offsets, if it differs from a model group only in values."""


class ArrayTree(Protocol):
    """An open file. Paths have no leading slash, and the root is "". It may itself be an array.

    Methods raise `Invalid` for missing or corrupt data, and `OSError` if the storage fails.
    """

    def get_node(self, path: str) -> LazyArray | None:
        """The array at `path`, or None for a group."""

    def list_entries(self, path: str) -> list[Entry]:
        """The children of a group, unordered and unopened."""

    def create_address_lookup(self, path: str, arrays: Sequence[str]) -> AddressLookup | None:
        """Uses the group at `path`, whose `arrays` all have an address, as the model."""

    def list_attribute_names(self, path: str) -> list[str]: ...

    def read_attribute(self, path: str, name: str) -> Array: ...

    def get_linked_files(self) -> list[FileInfo]:
        """The other files that were looked up so far, at any depth. Missing ones are included."""

    def close(self) -> None: ...


def get_full_region(shape: Shape) -> Region:
    return tuple([slice(0, size) for size in shape])


def get_region_shape(region: Region) -> Shape:
    return tuple([axis_slice.stop - axis_slice.start for axis_slice in region])


def shift_slice(extent: slice, origin: int) -> slice:
    return slice(extent.start - origin, extent.stop - origin)


def crop_inner(values: Array, region: Region, rank: int) -> Array:
    """Applies the slices of `region` beyond `rank`, which index the axes of a subarray dtype."""
    return values[(slice(None),) * rank + region[rank:]] if len(region) > rank else values


create_corruption_error = partial(Invalid, RejectionReason.CORRUPT_DATA)
create_missing_data_error = partial(Invalid, RejectionReason.MISSING_DATA)
create_unreadable_error = partial(Invalid, RejectionReason.UNREADABLE_FILE)
create_unsupported_error = partial(Invalid, RejectionReason.UNSUPPORTED_DATA)


def create_missing_key_error(path: str) -> Invalid:
    return Invalid(RejectionReason.MISSING_KEY, f"there is no '{path}'.")


def create_truncation_error(required_bytes: int, file_size: int) -> Invalid:
    detail = f"the file has {file_size:,} bytes, but needs {required_bytes:,}."
    return create_corruption_error(detail)


def create_pickle_error(name: str) -> Invalid:
    detail = f"'{name}' holds pickled Python objects, which are never loaded."
    return create_unsupported_error(detail)
