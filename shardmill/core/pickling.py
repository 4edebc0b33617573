"""Pickles users' code by value, including ordinary code that cloudpickle cannot pickle."""

import abc
import functools
import io
import operator
import pickle
import sys
import types
import weakref
from collections import ChainMap
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cloudpickle


def _reduce_cached_function(function: Any) -> Any:
    """Pickles by name if a worker can import it, and otherwise by value with an empty cache."""
    with suppress(KeyError, AttributeError):
        module = sys.modules[function.__module__]
        importable = operator.attrgetter(function.__qualname__)(module)
        if function.__module__ != "__main__" and importable is function:
            return function.__qualname__
    excluded = ("cache_parameters", "__annotate__")
    state = {name: value for name, value in vars(function).items() if name not in excluded}
    return _create_cached_function, (function.__wrapped__, function.cache_parameters()), state


def _create_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _reduce_weak_dictionary(dictionary: Any) -> Any:
    return weakref.WeakKeyDictionary, (), None, None, iter(list(dictionary.items()))


def _copy_without_annotations(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    for name in ("name", "qualname", "module", "doc", "defaults", "kwdefaults", "dict"):
        setattr(copy, f"__{name}__", getattr(function, f"__{name}__"))
    return copy


_REDUCERS: dict[type, Any] = {
    type(functools.cache(len)): _reduce_cached_function,
    weakref.WeakKeyDictionary: _reduce_weak_dictionary,  # In `functools.singledispatch`.
    # From Python 3.14, the annotations of an abstract class refer to its whole namespace.
    type(vars(abc.ABC)["_abc_impl"]): lambda _: (type(None), ()),
}


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table = ChainMap(_REDUCERS, cloudpickle.Pickler.dispatch_table)

    def reducer_override(self, value: Any) -> Any:
        try:
            return super().reducer_override(value)
        except Exception:
            if not isinstance(value, types.FunctionType):
                raise
        # A lazy annotation may not evaluate, such as a name imported under `TYPE_CHECKING`.
        return super().reducer_override(_copy_without_annotations(value))


def pickle_by_value(value: object) -> bytes:
    file = io.BytesIO()
    ValuePickler(file).dump(value)
    return file.getvalue()


@dataclass(frozen=True)
class ByValue[T]:
    """Makes any pickler, such as Beam's, use `pickle_by_value` for `value`."""

    value: T

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_by_value, (pickle_by_value(self.value),)

    def __call__(self: "ByValue[Any]", *arguments: Any) -> Any:
        return self.value(*arguments)


def _load_by_value(pickled: bytes) -> ByValue[Any]:
    return ByValue(pickle.loads(pickled))
