"""Maps stable names to implementations. Manifests record the names, so modules can be moved."""

import functools
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from typing import Any


class Registry[T](Mapping[str, T]):
    """Built-in entries, entries added with `register`, and the entry points of `group`.

    An entry may be an import path such as `package.module:Class`, which is loaded on first use.
    Entry points are read only when a lookup misses or all names are listed, since that is slow.
    """

    def __init__(self, group: str, import_paths: Mapping[str, str] | None = None) -> None:
        self._group = group
        self._entries: dict[str, T | str] = dict(import_paths or {})

    def register[U](self, name: str) -> Callable[[U], U]:
        """Returns a decorator that adds an implementation under `name`."""

        def add_entry(implementation: U) -> U:
            self._entries[name] = implementation  # type: ignore[assignment]
            return implementation

        return add_entry

    def find_name(self, implementation: type) -> str | None:
        """The name of exactly this class, not of a base class."""
        import_path = f"{implementation.__module__}:{implementation.__qualname__}"
        for name, entry in self._entries.items():
            if entry is implementation or entry == import_path:
                return name
        return next((name for name in self._entry_points if self[name] is implementation), None)

    @functools.cached_property
    def _entry_points(self) -> dict[str, str]:
        from importlib.metadata import entry_points

        return {entry.name: entry.value for entry in entry_points(group=self._group)}

    def __getitem__(self, name: str) -> T:
        entry = self._entries[name] if name in self._entries else self._entry_points[name]
        return pkgutil.resolve_name(entry) if isinstance(entry, str) else entry

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries | self._entry_points)

    def __len__(self) -> int:
        return len(self._entries | self._entry_points)


def get_recorded_name(registry: Registry[Any], model: object) -> str:
    """An unregistered class is recorded under its own name."""
    return registry.find_name(type(model)) or type(model).__name__


def describe_model(registry: Registry[Any], model: Any) -> dict[str, Any]:
    """`{name: fields}` for a pydantic model, as a manifest records it."""
    return {get_recorded_name(registry, model): model.model_dump(mode="json")}
