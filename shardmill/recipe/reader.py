"""Reads inputs with the function in `Recipe.reader`."""

import contextlib
import pickle
import posixpath
import shutil
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.core.columns import get_column_size_bytes
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.pickling import pickle_by_value
from shardmill.input_formats.base import LazyArray
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.discovery import list_members
from shardmill.input_formats.trees import InputHandle, MappingTree
from shardmill.steps.user_functions import FUNCTION_LOCK, convert_to_array

_CACHE_BYTES = 64 << 20
_MIN_ENTRY_BYTES = 64 << 10


class FunctionReader:
    """The `InputFormat` of `Recipe.reader`. It keeps the latest results, which partitions share."""

    def __init__(self, function: Callable[[str], Any]) -> None:
        self.function = function
        self.name = getattr(function, "__name__", type(function).__name__)
        self._results = BoundedCache[FileInfo, dict[str, Array]](_CACHE_BYTES, _get_result_bytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_reader, (pickle_by_value(self.function),)

    def __call__(self, handle: InputHandle) -> MappingTree:
        with FUNCTION_LOCK:
            arrays = self._results.get_or_compute(handle.info, lambda: self._read_file(handle.info))
        return MappingTree(handle, {name: _describe_array(a) for name, a in arrays.items()})

    def _read_file(self, info: FileInfo) -> dict[str, Array]:
        with _copy_to_disk(info.path) as path:
            try:
                return dict(_flatten_result(self.function(path)))
            except Invalid:
                raise
            except (Exception, SystemExit) as error:
                frames = traceback.extract_tb(error.__traceback__)[1:2]
                location = "".join(
                    f" ({f.filename}, line {f.lineno})" for f in frames if f.filename != __file__
                )
                raise ShardmillError(
                    f"{info.path}: the reader {self.name}{location} failed with "
                    f"{type(error).__name__}: {error}. To reject such a file, raise "
                    "shardmill.Invalid(reason, detail)."
                ) from error


def _load_reader(pickled_function: bytes) -> FunctionReader:
    return FunctionReader(pickle.loads(pickled_function))


def _get_result_bytes(arrays: dict[str, Array]) -> int:
    return _MIN_ENTRY_BYTES + sum(map(get_column_size_bytes, arrays.values()))


def _describe_array(values: Array) -> LazyArray:
    array = LazyArray.from_values(values)
    array.nbytes = get_column_size_bytes(values) if values.dtype.hasobject else None
    return array


def _flatten_result(result: Any, prefix: str = "") -> Iterator[tuple[str, Array]]:
    """A nested dict is a group. Arrays are copied, since a function may reuse or map its buffer."""
    if not isinstance(result, Mapping):
        raise TypeError(f"it must return a dict of arrays, and returned {type(result).__name__}")
    for name, value in result.items():
        if isinstance(value, Mapping):
            yield from _flatten_result(value, f"{prefix}{name}/")
            continue
        if np.ma.is_masked(value):
            if value.dtype.kind not in "fc":
                raise TypeError(f"'{name}' has masked {value.dtype} values: call its filled()")
            value = value.filled(np.nan)
        is_native = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mMV"
        yield (
            f"{prefix}{name}".strip("/"),
            np.array(value) if is_native else convert_to_array(value),
        )


@contextlib.contextmanager
def _copy_to_disk(path: str) -> Iterator[str]:
    """A local path with the same name as the file or directory `path`."""
    if storage.is_on_disk(path):
        yield path
        return
    with tempfile.TemporaryDirectory(prefix="shardmill-") as directory:
        local_path = posixpath.join(directory, posixpath.basename(path))
        names = [""] if storage.file_exists(path) else [f"/{m.path}" for m in list_members(path)]
        for name in (name for name in names if ".." not in name.split("/")):
            with (
                storage.open_read(path + name) as source,
                storage.create_file(local_path + name, durable=False) as target,
            ):
                shutil.copyfileobj(source, target, 8 << 20)
        yield local_path
