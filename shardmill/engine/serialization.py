"""Serializes data between stages. Compressed pages take 1/40 of the memory of Python objects."""

import io
import pickle
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from enum import Enum
from functools import lru_cache
from typing import Any, Self

from zlib_ng import zlib_ng

_PAGE_WEIGHT = 1000

_ALLOWED_CLASSES = {
    "builtins": {"range", "slice", "complex", "bytearray", "bytes", "str"},
    "collections": {"Counter"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
}


class _DataUnpickler(pickle.Unpickler):
    """Builds arrays and our own records, and nothing that could run code."""

    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED_CLASSES.get(module, ()):
            return super().find_class(module, name)
        if module.startswith("shardmill.") and "." not in name and "__" not in module:
            cls = super().find_class(module, name)
            if isinstance(cls, type) and (is_dataclass(cls) or issubclass(cls, tuple | Enum)):
                return cls
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")


def serialize_data(value: Any) -> bytes:
    return pickle.dumps(value, protocol=5)


def deserialize_data(data: bytes | memoryview) -> Any:
    return _DataUnpickler(io.BytesIO(data)).load()


@dataclass(frozen=True)
class PagedSequence[T](Sequence[T]):
    """A list in compressed pages. A process holds only the last few pages as objects."""

    pages: tuple[bytes, ...] = ()
    starts: tuple[int, ...] = (0,)
    """The index of each page's first item, then the length."""

    @classmethod
    def from_items(cls, items: Iterable[T], weight: Callable[[T], int] = lambda item: 1) -> Self:
        """An item's `weight` is about the number of files or locations that it names."""
        pages, starts = [], [0]
        for page in batch_by_size(items, weight, _PAGE_WEIGHT):
            pages.append(zlib_ng.compress(serialize_data(page), 6))
            starts.append(starts[-1] + len(page))
        return cls(tuple(pages), tuple(starts))

    @classmethod
    def concatenate_all(cls, sequences: Iterable["PagedSequence[T]"]) -> "PagedSequence[T]":
        pages: list[bytes] = []
        starts = [0]
        for sequence in sequences:
            pages += sequence.pages
            starts += [starts[-1] + start for start in sequence.starts[1:]]
        return cls(tuple(pages), tuple(starts))

    def __len__(self) -> int:
        return self.starts[-1]

    def __iter__(self) -> Iterator[T]:
        return (item for page in self.pages for item in _decode_page(page))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        index = range(len(self))[index]
        page = bisect_right(self.starts, index) - 1
        return _decode_page(self.pages[page])[index - self.starts[page]]


def batch_by_size[T](
    items: Iterable[T], get_size: Callable[[T], int], min_size: float
) -> Iterator[list[T]]:
    """Groups consecutive `items`. Every group but the last has a total of at least `min_size`."""
    group, total_size = [], 0
    for item in items:
        group.append(item)
        total_size += get_size(item)
        if total_size >= min_size:
            yield group
            group, total_size = [], 0
    if group:
        yield group


@lru_cache(maxsize=2)
def _decode_page(page: bytes) -> Any:
    return deserialize_data(zlib_ng.decompress(page))
