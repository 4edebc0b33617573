"""Finds the user's modules that workers need, and copies their state to spawned workers.

A spawned worker imports those modules again. Without the copy it would silently ignore an assignment
like `helpers.SCALE = 2`, which a forked worker and `workers=1` both see.
"""

import io
import pickle
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from types import CodeType, FunctionType, ModuleType
from typing import Any, override

import cloudpickle

from shardmill.core.errors import create_unpicklable_error
from shardmill.core.pickling import ValuePickler, pickle_by_value
from shardmill.recipe.local_code import Imports, follow_imports, is_library, list_code_imports


class _ImportRecorder(ValuePickler):
    """Records the modules that a pickle refers to, and those that its functions import."""

    def __init__(self) -> None:
        super().__init__(io.BytesIO())
        self.modules: set[str] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            self.modules.update(list_code_imports(value))
        elif isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif isinstance(value, type | FunctionType):
            self.modules.add(value.__module__ or "")
        return super().reducer_override(value)


def list_imports(code: object) -> Imports:
    """Returns what unpickling and running `code` would import."""
    recorder = _ImportRecorder()
    try:
        recorder.dump(code)
    except Exception as error:
        raise create_unpicklable_error("Your code", error) from None
    return follow_imports(recorder.modules)


class ModuleStateImporter(SourceFileLoader):
    """An import hook for a worker. It imports one module, and restores its state in the launcher."""

    def __init__(self, module: ModuleType, name: str, path: str) -> None:
        super().__init__(name, path)
        self._values = dict(_pickle_attributes(module))

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return spec_from_file_location(name, self.path, loader=self) if name == self.name else None

    @override
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        imported_values = dict(_pickle_attributes(module))
        for (class_name, name), pickled in self._values.items():
            # Equal values stay, because other objects may depend on their identity.
            if imported_values.get((class_name, name)) != pickled:
                owner = getattr(module, class_name) if class_name else module
                _assign_attribute(owner, name, pickle.loads(pickled))


@contextmanager
def pickle_importing_modules_by_value() -> Iterator[None]:
    """Covers a module that converts while it is imported: a worker must not import it again."""
    names = {
        frame.f_globals.get("__name__", "")
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "<module>"
    }
    with ExitStack() as stack:
        for name in names - {"__main__", *cloudpickle.list_registry_pickle_by_value()}:
            if (module := sys.modules.get(name)) and not is_library(name):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def capture_module_states(code: object) -> Iterator[ModuleStateImporter]:
    """Yields an import hook for each loaded module of the user's own that `code` may import."""
    for path, file in list_imports(code).files.items():
        name = path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        module = sys.modules.get(name)
        if module and name not in cloudpickle.list_registry_pickle_by_value():
            yield ModuleStateImporter(module, name, str(file))


def _assign_attribute(owner: object, name: str, value: Any) -> None:
    """Updates a container in place, since `from module import name` may have aliased it."""
    current = vars(owner).get(name)
    has_same_type = type(current) is type(value)
    if has_same_type and isinstance(current, dict | set):
        current.clear()
        current.update(value)
    elif has_same_type and isinstance(current, list):
        current[:] = value
    else:
        setattr(owner, name, value)


def _pickle_attributes(module: ModuleType) -> Iterator[tuple[tuple[str, str], bytes]]:
    """Keys are the class name (empty for the module itself) and the attribute name."""
    for name, value in list(vars(module).items()):
        is_module = isinstance(value, ModuleType)
        if name.startswith("__") or (is_module and value.__name__ == f"{module.__name__}.{name}"):
            continue
        attributes = {("", name): value}
        if isinstance(value, type) and value.__module__ == module.__name__:
            for key, member in vars(value).items():
                if not (key.startswith("_") or hasattr(type(member), "__get__")):
                    attributes[name, key] = member
        for location, attribute in attributes.items():
            with suppress(Exception):  # For a lock or an open file, the worker keeps its own.
                yield location, pickle_by_value(attribute)
