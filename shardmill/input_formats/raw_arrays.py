"""Describes an uncompressed array whose offset a format's header states."""

from typing import Any

import numpy as np

from shardmill.input_formats.base import LazyArray, Shape, create_truncation_error
from shardmill.input_formats.contiguous import ByteSource, ContiguousArray


def describe_contiguous_array(
    file: ByteSource, offset: int, shape: Shape, dtype: np.dtype[Any]
) -> LazyArray:
    """The C-order array at `offset`. It has a `problem` if `file` ends before the array does."""
    read_region = ContiguousArray(file, offset, shape, dtype).read
    array = LazyArray(shape, dtype, read_region, address=offset)
    if (end_offset := offset + array.size * dtype.itemsize) > file.size:
        array.problem = create_truncation_error(end_offset, file.size)
    return array
