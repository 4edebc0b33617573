"""The dtype, shape and `Example` encoding of a feature."""

import math
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from shardmill.core.errors import UsageError

Array = NDArray[Any]
Indices = NDArray[np.int64]

Column = Array | list[Array]
"""One feature of many samples: an array with a leading sample axis, or a list if shapes differ.

Numbers are in native byte order. Strings are `bytes` in arrays of dtype `object`.
"""

Encoding = Literal["float_list", "int64_list", "bytes_list", "raw", "jpeg", "png"]
"""`raw` is a `bytes_list` with one value: the array's little-endian bytes in C order.

`jpeg` and `png` are a `bytes_list` with an image file for each frame: see `image_encoding`.
"""

STRING = "string"
RECORD = "record"
"""The only feature of a dataset whose records were copied without being parsed."""

_SHAPE = attrgetter("shape")
_ENCODING_BY_DTYPE: dict[str, Encoding] = {STRING: "bytes_list", "float32": "float_list"}


@dataclass(frozen=True, slots=True)
class Field:
    """The dtype (a numpy name, or "string") and shape of one sample. `None` is an axis that varies."""

    dtype: str
    shape: tuple[int | None, ...]

    @classmethod
    def from_column(cls, column: Column) -> "Field":
        """Describes the samples in `column`. A list must hold one dtype and rank, and not be empty."""
        if isinstance(column, np.ndarray):
            return Field(get_dtype_name(column.dtype), column.shape[1:])
        axes = zip(*set(map(_SHAPE, column)), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in axes)
        return Field(get_dtype_name(column[0].dtype), shape)

    @property
    def numpy_dtype(self) -> np.dtype[Any]:
        return np.dtype(object if self.dtype == STRING else self.dtype)

    @property
    def varies(self) -> bool:
        return None in self.shape

    @property
    def nbytes(self) -> int:
        """The size of one numeric sample, or 0 if an axis varies."""
        return self.numpy_dtype.itemsize * math.prod(size or 0 for size in self.shape)

    def merge_shapes(self, other: "Field") -> "Field":
        """Marks the axes that differ from `other` as varying. Requires equal dtype and rank."""
        axes = zip(self.shape, other.shape, strict=True)
        return Field(self.dtype, tuple(a if a == b else None for a, b in axes))

    def __str__(self) -> str:
        return f"{self.dtype} {format_shape(self.shape)}"


@dataclass(frozen=True, slots=True)
class Feature(Field):
    """A field with its encoding. If an axis varies, records also carry `NAME/shape` as int64s."""

    encoding: Encoding

    @classmethod
    def from_field(cls, field: Field, encoding: Encoding | None = None) -> Self:
        """The default `encoding` is lossless and does not widen arrays."""
        default = _ENCODING_BY_DTYPE.get(field.dtype, "raw")
        if field.shape == () and np.can_cast(field.numpy_dtype, np.int64):
            default = "int64_list"
        return cls(field.dtype, field.shape, encoding or default)


@lru_cache(maxsize=256)
def get_dtype_name(dtype: np.dtype[Any]) -> str:
    """Cached, because `dtype.name` takes longer than reading a small array."""
    return STRING if dtype.kind == "O" else dtype.name


def get_shape_feature_name(name: str) -> str:
    """Names the feature that stores the shape of the variable-shape feature `name`."""
    return f"{name}/shape"


def format_shape(shape: tuple[int | None, ...]) -> str:
    return str(tuple(shape)).replace("None", "?")


def stack_samples(samples: list[Array]) -> Column:
    """Stacks one or more samples of one dtype into a column."""
    if len(samples) == 1:
        return samples[0][np.newaxis]
    if len(set(map(_SHAPE, samples))) > 1:
        return samples
    # np.stack is the slower of the two, but np.array would keep 0-d arrays of objects as they are.
    return np.stack(samples) if samples[0].dtype.kind == "O" else np.array(samples)


def take_samples(column: Column, indices: Indices | slice) -> Column:
    if isinstance(indices, slice):
        return column[indices]
    return [column[i] for i in indices.tolist()] if isinstance(column, list) else column[indices]


def format_values(column: Column, subject: str) -> list[bytes]:
    """Returns the one value of each sample as text. An integral float is written as an integer."""
    if isinstance(column, list) or column.size != len(column):
        raise UsageError(f"{subject} needs one value a sample, but is {Field.from_column(column)}.")
    values = column.reshape(-1)
    if values.dtype.kind == "f":
        return [str(int(value) if value.is_integer() else value).encode() for value in values]
    texts: list[bytes] = (values if values.dtype.hasobject else values.astype(bytes)).tolist()
    return [text.lower() for text in texts] if values.dtype.kind == "b" else texts
