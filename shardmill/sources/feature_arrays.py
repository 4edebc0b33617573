"""Converts stored values of any dtype to feature values: native numeric types or bytes."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import STRING, Array, Column, Field, get_dtype_name, stack_samples
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import base
from shardmill.input_formats.base import ArrayTree, LazyArray, Region, Shape, get_full_region

LENGTHS = "lengths"
"""The member of a ragged array that holds the length of each of its elements."""

_SUMMED_ELEMENT_COUNT = 1 << 20


@dataclass(slots=True)
class FeatureArray:
    """A stored array that makes one feature: it is not compound, and its dtype can be written."""

    stored: LazyArray
    dtype: str
    is_ragged: bool
    """Whether each element is a variable-length row."""

    @classmethod
    def from_array(cls, stored: LazyArray, name: str) -> "FeatureArray":
        inner = _get_ragged_dtype(stored.dtype)
        if stored.problem and stored.problem.reason == RejectionReason.UNSUPPORTED_DATA:
            raise stored.problem
        if (
            inner is not None
            and inner.kind not in "biufc"
            and (inner.kind != "O" or inner.metadata)
        ):
            detail = f"'{name}' holds ragged rows of {inner}, not of numbers."
            raise Invalid(RejectionReason.UNSUPPORTED_DATA, detail)
        return cls(stored, _get_feature_dtype(inner or stored.dtype, name), inner is not None)

    @property
    def shape(self) -> Shape:
        return self.stored.shape

    @property
    def is_opaque(self) -> bool:
        return self.stored.dtype.kind == "O" and self.stored.nbytes is None

    @property
    def inline_bytes(self) -> int:
        """The size without variable-length parts."""
        return self.stored.size * self.stored.dtype.itemsize

    def get_element_bytes(self, with_heap: bool) -> float:
        """Returns the mean element size. `with_heap` includes the variable-length parts."""
        stored = self.stored
        if stored.nbytes is not None:
            return stored.nbytes / max(stored.size, 1)
        heap_bytes = 0
        if with_heap and stored.heap_sizes and stored.size and not stored.problem:
            with contextlib.suppress(Invalid):  # Reading will report it.
                heap_bytes = _sum_elements(stored.heap_sizes)
        return stored.dtype.itemsize + heap_bytes / max(stored.size, 1)

    def read(self, region: Region) -> Array:
        if self.stored.problem:
            raise Invalid(self.stored.problem.reason, self.stored.problem.detail)
        values = np.asarray(self.stored.read_region(region))
        if not self.is_ragged and values.shape != (expected := base.get_region_shape(region)):
            detail = f"a read returned shape {values.shape}, not {expected}: it may be truncated."
            raise Invalid(RejectionReason.MISSING_DATA, detail)
        return values if self.is_ragged else _to_feature_values(values)

    def read_sample(self, as_float32: bool = False) -> Array:
        """Reads all values as one sample. With `as_float32`, float64 may be returned as float32."""
        if as_float32 and self.stored.read_single and not self.stored.problem:
            return self.stored.read_single()
        values = self.read(get_full_region(self.shape))
        return self.to_column(values[np.newaxis])[0] if self.is_ragged else values

    def to_column(self, samples: Array) -> Column:
        """Concatenates the ragged rows of each sample. Axis 0 of `samples` is the sample axis."""
        if not self.is_ragged:
            return samples
        dtype = Field(self.dtype, ()).numpy_dtype
        empty_row = np.empty(0, dtype)
        rows = samples.reshape(len(samples), math.prod(samples.shape[1:]))
        if rows.shape[1] == 1:  # Concatenating a single row would take longer than reading it.
            return stack_samples(list(map(np.asarray, rows[:, 0], itertools.repeat(dtype))))
        return stack_samples([np.concatenate([empty_row, *row], dtype=dtype) for row in rows])


def _sum_elements(stored: LazyArray) -> int:
    if not stored.shape:
        return int(stored.read_region(()))
    row_count, inner = stored.shape[0], get_full_region(stored.shape[1:])
    step = max(_SUMMED_ELEMENT_COUNT * row_count // stored.size, 1)
    blocks = (slice(start, min(start + step, row_count)) for start in range(0, row_count, step))
    return sum(int(stored.read_region((rows, *inner)).sum()) for rows in blocks)


def _to_feature_values(values: Array) -> Array:
    """Converts numeric values to native byte order, times to integers, and the rest to `bytes`."""
    kind = values.dtype.kind
    if kind in "biufcmM":
        values = values.astype(values.dtype.newbyteorder("="), copy=False)
        return values.view(np.int64 if kind in "mM" else values.dtype.str)
    if kind == "U":
        values = np.asarray(np.strings.encode(values, "utf-8", "backslashreplace"))
    return values.astype(object, copy=False)


def get_field(stored: LazyArray, name: str, path: str) -> LazyArray:
    """Returns one field of a compound array, or the lengths of a ragged one."""
    if name == LENGTHS and _get_ragged_dtype(stored.dtype) is not None:
        return stored.map_values(np.dtype(np.int64), np.vectorize(len, otypes=[np.int64]))
    if name not in (stored.dtype.names or ()):
        raise base.create_missing_key_error(path)
    dtype, rank = stored.dtype[name], len(stored.shape)

    def read(region: Region) -> Array:
        return base.crop_inner(stored.read_region(region[:rank])[name], region, rank)

    shape = stored.shape + dtype.shape
    chunks = stored.chunk_shape and stored.chunk_shape + dtype.shape
    return replace(
        stored, shape=shape, dtype=dtype.base, read_region=read, chunk_shape=chunks, address=None
    )


def flatten_fields(stored: LazyArray, path: str) -> Iterator[tuple[str, LazyArray]]:
    """Yields the array or, if it is compound, each of its innermost fields."""
    if not stored.dtype.names:
        yield path, stored
    for name in stored.dtype.names or ():
        field_path = f"{path}/{name}".lstrip("/")
        yield from flatten_fields(get_field(stored, name, field_path), field_path)


def open_attribute(tree: ArrayTree, path: str, name: str) -> LazyArray:
    values = tree.read_attribute(path, name)
    return LazyArray(values.shape, values.dtype, lambda _: values)


def _get_ragged_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    inner = dtype.metadata and dtype.metadata.get("vlen")
    return inner if isinstance(inner, np.dtype) else None


def _get_feature_dtype(dtype: np.dtype[Any], name: str) -> str:
    kind = dtype.kind
    if kind in "fc" and dtype.itemsize > (8 if kind == "f" else 16):
        detail = f"'{name}' is a long double ({dtype.name}), whose bytes differ between machines."
        raise Invalid(RejectionReason.UNSUPPORTED_DATA, detail)
    if kind in "biufc":
        return get_dtype_name(dtype)
    if kind in "mM":
        return "int64"
    if dtype.names:
        detail = f"'{name}' is compound. Name its fields: {', '.join(dtype.names)}."
        raise Invalid(RejectionReason.WRONG_DTYPE, detail)
    if dtype.metadata and "ref" in dtype.metadata:
        detail = f"'{name}' holds references to other parts of the file."
        raise Invalid(RejectionReason.UNSUPPORTED_DATA, detail)
    return STRING
