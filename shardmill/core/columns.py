"""Samples as named columns: slicing, concatenation, rebatching and padding."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

import numpy as np

from shardmill.core.features import STRING, Array, Column, Field, get_shape_feature_name

Columns = dict[str, Column]
Sample = dict[str, Any]


def map_arrays(function: Callable[[Array], Array], column: Column) -> Column:
    """Applies an elementwise function to an array, or to each array of a ragged column."""
    return list(map(function, column)) if isinstance(column, list) else function(column)


def make_contiguous(column: Column) -> Column:
    """Copies the arrays that are not C-contiguous, aligned and writable."""
    return map_arrays(lambda array: array if array.flags.carray else array.copy(), column)


def flatten_values(column: Column) -> Array:
    return np.concatenate(column, axis=None) if isinstance(column, list) else column.ravel()


def get_column_size_bytes(column: Column) -> int:
    """Strings count with their length, not with the size of a pointer."""
    if isinstance(column, list):
        return sum(map(get_column_size_bytes, column))
    return sum(map(len, column.flat)) if column.dtype == object else column.nbytes


def count_samples_in_columns(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def iterate_samples(columns: Mapping[str, Iterable[Any]]) -> Iterator[Sample]:
    return map(dict, map(zip, repeat(tuple(columns)), zip(*columns.values(), strict=True)))


def rebatch_chunks(
    chunks: Iterable[Columns], size: int, drop_last: bool = False, first_sizes: Iterable[int] = ()
) -> Iterator[Columns]:
    """Yields batches of `first_sizes`, then of `size`. Copies only across chunk boundaries."""
    sizes = chain(first_sizes, repeat(size))
    pending: list[Columns] = []
    remaining = next(sizes)
    for chunk in chunks:
        start, count = 0, count_samples_in_columns(chunk)
        while start < count:
            stop = min(start + remaining, count)
            pending.append({name: column[start:stop] for name, column in chunk.items()})
            remaining -= stop - start
            start = stop
            if not remaining:
                yield concatenate_columns(pending)
                pending, remaining = [], next(sizes)
    if pending and not drop_last:
        yield concatenate_columns(pending)


def slice_chunks(chunks: Iterable[Columns], start: int, stop: int) -> Iterator[Columns]:
    """Yields the samples from index `start` up to `stop`, and exhausts `chunks`."""
    for chunk in chunks:
        count = count_samples_in_columns(chunk)
        if max(start, 0) < min(stop, count):
            yield {name: column[max(start, 0) : stop] for name, column in chunk.items()}
        start, stop = start - count, stop - count


def concatenate_columns(chunks: list[Columns]) -> Columns:
    if len(chunks) == 1:
        return chunks[0]
    result: Columns = {}
    for name in chunks[0]:
        parts = [chunk[name] for chunk in chunks]
        shapes = {None if isinstance(part, list) else part.shape[1:] for part in parts}
        is_ragged = len(shapes) > 1 or None in shapes
        result[name] = list(chain.from_iterable(parts)) if is_ragged else np.concatenate(parts)
    return result


def pad_columns(columns: Columns, features: Mapping[str, Field]) -> Columns:
    """Pads each feature whose shape varies to its largest sample, and adds `NAME/shape`."""
    result = dict(columns)
    for name, column in columns.items():
        if (field := features[name]).varies:
            shapes = np.array([sample.shape for sample in column], np.int64)
            fill = b"" if field.dtype == STRING else 0
            result[name] = padded = np.full((len(column), *shapes.max(0)), fill, field.numpy_dtype)
            for target, sample in zip(padded, column, strict=True):
                target[tuple(map(slice, sample.shape))] = sample
            result[get_shape_feature_name(name)] = shapes
    return result
