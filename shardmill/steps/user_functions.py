"""Steps that call user functions. Arguments and results are copied: a function may reuse a buffer."""

import inspect
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain, groupby, islice
from operator import attrgetter, itemgetter
from typing import Any, ClassVar

import numpy as np

from shardmill.core.batch import Batch, Key, Keys, Rejected
from shardmill.core.columns import Columns, Sample, get_column_size_bytes, iterate_samples
from shardmill.core.errors import Invalid, ShardmillError
from shardmill.core.features import Array, Column, stack_samples
from shardmill.core.system_limits import describe_limit, find_limit_errno
from shardmill.core.tuning import TUNING
from shardmill.steps.arguments import ArgumentError, check_arguments
from shardmill.steps.base import Outcome

MAX_PARTS = 2**20 - 1
"""The maximum number of output samples for one input sample."""

_SCALAR_TYPES = frozenset(np.dtype(code).type for code in "?bhilBHILefdFD")
"""Immutable, and with the attributes of an array, so they need no copy."""
_get_array_type = attrgetter("dtype", "ndim")
# The engine uses threads, and user functions need not be thread-safe.
FUNCTION_LOCK = threading.RLock()


@dataclass(frozen=True)
class FunctionStep:
    """A function may raise `shardmill.Invalid` to reject its input.

    If it has a second required parameter named `key`, or `keys` for a batch, that gets the key as text.
    """

    function: Callable[..., Any]
    reads: ClassVar[None] = None
    writes: ClassVar[frozenset[str]] = frozenset()
    can_filter: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not callable(self.function):
            actual = type(self.function).__name__
            expected = "a function of the whole sample as its first argument"
            raise ArgumentError(f"{type(self).__name__} takes {expected}, found {actual}.")

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    def _requires_parameter(self, name: str) -> bool:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())[1:]
        except (TypeError, ValueError):  # Some built-in functions have no signature.
            return False
        return any(p.name == name and p.default is p.empty for p in parameters)

    def _call_per_sample(
        self, batch: Batch, convert_result: Callable[[Any], Any]
    ) -> tuple[dict[int, Any], list[Rejected]]:
        """Calls the function on a private copy of each sample, and converts each result."""
        samples = iterate_samples(_copy_arrays(batch))
        function, results, rejected = self.function, {}, []
        takes_key = self._requires_parameter("key")
        with FUNCTION_LOCK:
            for index, sample in enumerate(samples):
                try:
                    result = (
                        function(sample, key=str(batch.keys[index]))
                        if takes_key
                        else function(sample)
                    )
                    results[index] = convert_result(result)
                except Invalid as error:
                    keys = batch.keys.take(np.array([index]))
                    rejected.append(Rejected(keys, error.reason, error.detail))
                except (Exception, SystemExit) as error:
                    raise self._create_error(error, batch.keys[index]) from error
        return results, rejected

    def _create_error(self, error: BaseException, key: Key) -> ShardmillError:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        location = f" ({frames[0].filename}, line {frames[0].lineno})" if frames else ""
        remedy = "To reject such a sample, raise shardmill.Invalid(reason, detail)."
        if limit_errno := find_limit_errno(error):
            remedy = describe_limit(limit_errno, "the function's files")
        problem = f"{self.name}{location} failed with {type(error).__name__}: {error}"
        return ShardmillError(f"{key}: {problem}. {remedy}")


@check_arguments
@dataclass(frozen=True)
class Filter(FunctionStep):
    """Keeps the samples for which `function(sample)` is true. The reason defaults to its name."""

    reason: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.reason or "", str):
            actual = type(self.reason).__name__
            raise ArgumentError(f"Filter's reason must be a str, found {actual}.")

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        results, rejected = self._call_per_sample(batch, bool)
        yield from rejected
        indices, is_kept = np.array([*results], np.int64), np.array([*results.values()], bool)
        if not is_kept.all():
            keys, reason = batch.keys.take(indices[~is_kept]), self.reason or self.name
            yield Rejected(keys, reason, f"{self.name} returned false", invalid=False)
        if is_kept.any():
            yield batch.take(indices[is_kept])


@check_arguments
@dataclass(frozen=True)
class Map(FunctionStep):
    """Replaces each sample, a dict of arrays, with `function(sample)`."""

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        # Results may be far larger than their inputs, so each slice is sized from the last.
        start, size = 0, 1
        while start < len(batch):
            nbytes = 1
            for outcome in self._map_samples(batch.take(slice(start, start + size))):
                if isinstance(outcome, Batch):
                    nbytes += sum(map(get_column_size_bytes, outcome.arrays.values()))
                yield outcome
            start += size
            size = max(min(size * 16, size * TUNING.partition_bytes // nbytes), 1)

    def _map_samples(self, batch: Batch) -> Iterator[Outcome]:
        samples, rejected = self._call_per_sample(batch, _copy_sample)
        yield from rejected
        keys = batch.keys.take(np.array([*samples], np.int64))
        yield from _build_batches([*samples.values()], keys)


@check_arguments
@dataclass(frozen=True)
class FlatMap(Map):
    """Replaces each sample with all that `function(sample)` yields. They stay in one split."""

    def _map_samples(self, batch: Batch) -> Iterator[Outcome]:
        results, rejected = self._call_per_sample(batch, _copy_samples)
        yield from rejected
        indices = np.array([*results], np.int64)
        counts = np.array([*map(len, results.values())], np.int64)
        if not counts.all():
            keys = batch.keys.take(indices[counts == 0])
            yield Rejected(keys, self.name, f"{self.name} yielded nothing", invalid=False)
        parts = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
        keys = replace(batch.keys.take(np.repeat(indices, counts)), part=parts)
        yield from _build_batches([*chain.from_iterable(results.values())], keys)


@check_arguments
@dataclass(frozen=True)
class MapBatch(FunctionStep):
    """Like `Map`, but fast on small samples: inputs and outputs have a leading sample axis.

    A sample's result must not depend on which others are in the batch.
    """

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        arrays, keywords = _copy_arrays(batch), {}
        if self._requires_parameter("keys"):
            keywords["keys"] = [str(batch.keys[index]) for index in range(len(batch))]
        try:
            with FUNCTION_LOCK:
                columns = _copy_batch_result(self.function(arrays, **keywords), len(batch))
        except Invalid as error:
            if len(batch) == 1:
                yield Rejected(batch.keys, error.reason, error.detail)
            else:  # Bisect to find the invalid samples.
                yield from self(batch.take(slice(len(batch) // 2)))
                yield from self(batch.take(slice(len(batch) // 2, None)))
        except (Exception, SystemExit) as error:
            raise self._create_error(error, batch.keys[0]) from error
        else:
            yield Batch(columns, batch.keys)


def _copy_arrays(batch: Batch) -> Columns:
    return {
        name: [sample.copy() for sample in column] if isinstance(column, list) else column.copy()
        for name, column in batch.arrays.items()
    }


def _copy_samples(result: Any) -> list[Sample]:
    samples = list(map(_copy_sample, islice(result, MAX_PARTS + 1)))
    if len(samples) > MAX_PARTS:
        raise ValueError(f"it may make at most {MAX_PARTS:,} samples out of one")
    return samples


def _copy_sample(result: Any) -> Sample:
    items = (result if type(result) is dict and result else _require_dict(result)).items()
    return {k: v if type(v) in _SCALAR_TYPES else convert_to_array(v) for k, v in items}


def _copy_batch_result(result: Any, count: int) -> Columns:
    columns = {str(k): _convert_to_column(value) for k, value in _require_dict(result).items()}
    for name, column in columns.items():
        if getattr(column, "ndim", 1) == 0 or len(column) != count:
            raise ValueError(f"'{name}' needs a value for each of {count} samples")
    return columns


def _build_batches(samples: list[Sample], keys: Keys) -> Iterator[Batch]:
    """Makes a batch of each run of samples with equal names, dtypes and ranks."""
    if not samples:
        return
    if len(set(map(tuple, samples))) == 1:
        columns = {str(name): list(map(itemgetter(name), samples)) for name in samples[0]}
        if all(map(_have_same_type, columns.values())):
            yield Batch({name: stack_samples(column) for name, column in columns.items()}, keys)
            return
    start = 0
    for _, run in groupby(samples, lambda s: (*s, *map(_get_array_type, s.values()))):
        run_samples = list(run)
        yield from _build_batches(run_samples, keys.take(slice(start, start + len(run_samples))))
        start += len(run_samples)


def _have_same_type(arrays: list[Array]) -> bool:
    return len(set(map(_get_array_type, arrays))) == 1


def _require_dict(result: Any) -> Mapping[str, Any]:
    if not isinstance(result, (dict, Mapping)) or not result:
        raise TypeError(f"it must give a dict of features, and gave {type(result).__name__}")
    return result


def _convert_to_column(value: Any) -> Column:
    if isinstance(value, list) and value and isinstance(value[0], np.ndarray):
        if not _have_same_type(samples := list(map(convert_to_array, value))):
            raise TypeError("the arrays in a list must agree in dtype and rank")
        return stack_samples(samples)
    return convert_to_array(value)


def convert_to_array(value: Any) -> Array:
    array = np.array(value)
    dtype = array.dtype
    if dtype.kind in "biufc":
        return array if dtype.isnative else array.astype(dtype.newbyteorder("="))
    strings = np.array(value, dtype=object)  # Unlike dtype "S", this keeps trailing zero bytes.
    for index, item in enumerate(strings.flat):
        if not isinstance(item, str | bytes):
            raise TypeError(f"a feature holds numbers or strings, not {type(item).__name__}")
        strings.flat[index] = item.encode() if isinstance(item, str) else bytes(item)
    return strings
