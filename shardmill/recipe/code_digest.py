"""Computes a digest of the user's code and of the values that it uses, to detect a changed recipe.

An object is hashed by the state that pickle would save. The pickled bytes cannot be used: they
refer to code by name, and differ between processes.
"""

import copyreg
import dis
import enum
import gc
import hashlib
import inspect
import itertools
import operator
import re
import sys
import types
import weakref
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from shardmill.recipe.local_code import follow_imports, is_library, list_code_names

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")
_SCALARS = {type(None), bool, int, float, complex, str}
_get_code_attributes = operator.attrgetter(
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)
_VOLATILE_ATTRIBUTE = re.compile(
    r"__(doc|module|firstlineno|classdictcell|slotnames|signature|annot\w+)__"
    r"|__pydantic_(core_schema|validator|serializer|parent_namespace|setattr_handlers)__|cls_ref"
    r"|_abc_impl|_value2member_map_|_inverted_|cache_token|_ufunc"
)
"""Attributes in which Python, pydantic and numpy keep caches, addresses and derived values."""


def compute_code_digest(value: Any) -> str:
    """Follows functions through their globals and closures. Installed libraries count by name."""
    return _hash_value(value, {}).hex()[:16]


def _hash_value(root: Any, seen: dict[int, tuple[int, Any]]) -> bytes:
    digest, pending, seen_count = hashlib.sha256(), [root], len(seen)
    while pending:
        value = pending.pop()
        value_type = type(value)
        if value_type is bytes:
            data = value
        elif value_type in _SCALARS or issubclass(value_type, np.generic):
            data = repr(value).encode()
        elif value_type in (set, frozenset):
            data = b"".join(sorted(_hash_value(item, seen) for item in value))
        elif id(value) in seen:
            data = b"again %d" % seen[id(value)][0]
        else:
            if value_type is not tuple:  # The identity of equal tuples is arbitrary.
                seen[id(value)] = len(seen), value
            components = _list_components(value)
            data = b"%d" % len(components)
            pending += components
        digest.update(f"{value_type.__name__} {len(data)} ".encode())
        digest.update(data)
    while len(seen) > seen_count:  # A set is unordered, so no item may affect the next.
        seen.popitem()
    return digest.digest()


def _list_components(value: Any) -> list[Any]:
    value_type = type(value)
    if value_type in (list, tuple, dict):
        return list(value.items() if value_type is dict else value)
    if value_type is np.ndarray and not value.dtype.hasobject:
        return [str(value.dtype), value.shape, value.tobytes()]
    if name := _find_library_name(value):
        return [name]
    match value:
        case types.CodeType():
            return _list_code_components(value)
        case types.FunctionType():
            return _list_function_components(value)
        case types.MethodType():
            return [value.__func__, value.__self__]
        case types.ModuleType():
            return [value.__name__, *_read_sources([value.__name__])]
        case type():
            attributes = _list_stable_attributes(vars(value))
            return [value_type, value.__name__, value.__bases__, attributes]
        case enum.Enum():
            return [value_type, _list_stable_attributes(vars(value), value_type)]
        case set() | frozenset():
            return [value_type, set(value), value.__getstate__()]
        case weakref.WeakKeyDictionary():  # A cache, as in `functools.singledispatch`.
            return []
    return _list_object_components(value)


def _list_code_components(code: types.CodeType) -> list[Any]:
    """Omits the line number that the body of a class stores, so that moving it changes nothing."""
    if "__firstlineno__" not in code.co_names:
        return list(_get_code_attributes(code))
    return [
        (instruction.opname, instruction.argval)
        for instruction, following in itertools.pairwise(dis.get_instructions(code))
        if following.argval != "__firstlineno__"
    ]


def _find_library_name(value: Any) -> str | None:
    """Returns the qualified name of `value`, if it is a function or class of a library."""
    if not callable(value):
        return None
    with suppress(Exception):  # A custom `__getattr__` may raise anything.
        module = getattr(value, "__module__", None) or type(value.__self__).__module__
        for name in (value.__name__, value.__qualname__) if is_library(module) else ():
            with suppress(AttributeError):
                if operator.attrgetter(name)(sys.modules[module]) is value:
                    # shardmill's modules may move without changing any recipe.
                    is_shardmill = module.startswith("shardmill.")
                    return f"{'shardmill' if is_shardmill else module}.{name}"
    return None


def _list_function_components(function: types.FunctionType) -> list[Any]:
    code, scope, cells = function.__code__, function.__globals__, {}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is assigned only on a branch that was not taken.
            cells[name] = cell.cell_contents
    signature: list[Any] = [function.__name__, function.__defaults__, function.__kwdefaults__]
    signature += [_list_stable_attributes(cells), _list_stable_attributes(vars(function))]
    if is_library(scope.get("__name__")) and code.co_filename == scope.get("__file__"):
        return [code.co_qualname, *signature]  # Created by a library, such as a decorator.
    referenced = [scope.get(name) for name in list_code_names(code, "LOAD_GLOBAL", "LOAD_NAME")]
    # A module's source does not show what the recipe has set in it.
    modules = [vars(m) for m in referenced if inspect.ismodule(m) and not is_library(m.__name__)]
    attributes = list(list_code_names(code, "LOAD_ATTR", "LOAD_METHOD"))
    referenced += [module.get(name) for module in modules for name in attributes]
    return [code, *signature, referenced, _read_sources(list_code_names(code, "IMPORT_NAME"))]


def _list_object_components(value: Any) -> list[Any]:
    value_type, torch, keras = type(value), sys.modules.get("torch"), sys.modules.get("keras")
    if torch and torch.is_storage(value):  # Its pickle holds its address.
        return [torch.empty(0, dtype=torch.uint8).set_(value.untyped().cpu()).numpy()]
    with suppress(Exception):  # An unpicklable object may raise anything.
        if keras and isinstance(value, keras.layers.Layer):  # Its pickle holds a timestamp.
            return [value_type, value.get_config(), value.get_weights()]
        reduce = copyreg.dispatch_table.get(value_type)
        reduced: Any = reduce(value) if reduce else value.__reduce_ex__(4)
        if not isinstance(reduced, str):
            factory, arguments, state, *items = (*reduced, None, None, None)[:5]
            states = state if type(state) is tuple else [state]  # Slots are a separate dict.
            state = [
                _list_stable_attributes(item, value_type) if type(item) is dict else item
                for item in states
            ]
            return [value_type, factory, arguments, state, [list(item or ()) for item in items]]
    if "__wrapped__" in getattr(value, "__dict__", ()):  # It may hold results, as `lru_cache` does.
        return [value_type, _list_stable_attributes(vars(value))]
    referents = [item for item in gc.get_referents(value) if item is not value_type]
    return [value_type, referents or _ADDRESS.sub("", repr(value))]


def _list_stable_attributes(attributes: Mapping[Any, Any], owner: type = object) -> Any:
    """Returns the attributes that do not change when the code runs or is reloaded, or None."""
    stable = []
    for name, value in attributes.items():
        is_cached = isinstance(inspect.getattr_static(owner, str(name), 0), cached_property)
        if not (is_cached or _VOLATILE_ATTRIBUTE.fullmatch(str(name))):
            is_nested = name == "__dict__" and type(value) is dict
            stable.append((name, _list_stable_attributes(value, owner) if is_nested else value))
    return stable or None


def _read_sources(modules: Iterable[str]) -> list[bytes]:
    return [file.read_bytes() for _, file in sorted(follow_imports(modules).files.items())]
