"""Distinguishes the user's modules from installed libraries, and follows their imports."""

import csv
import dis
import functools
import importlib.util
import os
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from shardmill.core.errors import UsageError
from shardmill.core.system_limits import read_optional_text

_BUILTIN_MODULES = {"", "__main__", "shardmill", *sys.stdlib_module_names}
_INSTALL_DIRECTORIES = {"site-packages", "dist-packages"}


class Imports(NamedTuple):
    files: dict[str, Path]
    """The source files of the user's modules, by the path that makes each importable."""
    libraries: set[str]
    """The installed top-level modules that are imported."""


def list_code_names(code: types.CodeType, *operations: str) -> Iterator[str]:
    """Yields the operand of each of `operations` in `code` and in its nested code objects."""
    yield from (op.argval for op in dis.get_instructions(code) if op.opname in operations)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from list_code_names(constant, *operations)


def list_code_imports(code: types.CodeType) -> Iterator[str]:
    return list_code_names(code, "IMPORT_NAME")


def follow_imports(modules: Iterable[str]) -> Imports:
    """Returns the transitive imports of the user's `modules`, by whole packages, without running them."""
    imports = Imports({}, set())
    pending, seen = list(modules), set(_BUILTIN_MODULES)
    while pending:
        name = pending.pop().partition(".")[0]
        locations = [] if name in seen else _find_module_paths(name)
        seen.add(name)
        user_locations = [location for location in locations if not _is_installed(location)]
        if locations and not user_locations:
            imports.libraries.add(name)
        for location in user_locations:
            files = _list_source_files(name, location)
            imports.files.update(files)
            pending += _list_imported_packages(files.values())
    return imports


def enable_sibling_imports(script: Path) -> None:
    """Adds the directory of `script` to `sys.path`. Raises if a module there is shadowed."""
    directory = script.resolve().parent
    # Appended, so that a user's file cannot shadow a library that shardmill imports.
    sys.path.append(str(directory))
    importlib.invalidate_caches()
    pending = _list_imported_packages([script])
    seen = {"", script.stem, "shardmill"}  # A clone of shardmill contains its source.
    while pending:
        name = pending.pop()
        module, package = directory / f"{name}.py", directory / name
        sibling = package if (package / "__init__.py").is_file() else module
        if name in seen or not sibling.exists():
            continue
        seen.add(name)
        locations = [location.resolve() for location in _find_module_paths(name)]
        if sibling.resolve() not in locations:
            raise UsageError(
                f"{script} needs {sibling}, but here 'import {name}' gives "
                f"{locations[0] if locations else 'another module'}. Rename one of the two."
            )
        pending += _list_imported_packages(_list_source_files(name, sibling).values())


def _list_imported_packages(files: Iterable[Path]) -> list[str]:
    names: list[str] = []
    for file in files:
        with suppress(SyntaxError, ValueError):  # A file that does not compile imports nothing.
            names += list_code_imports(compile(file.read_bytes(), str(file), "exec"))
    return [name.partition(".")[0] for name in names]


def is_library(module: str | None) -> bool:
    """Whether `module` is in the standard library, shardmill or an installed distribution."""
    package = (module or "").partition(".")[0]
    if package in _BUILTIN_MODULES:
        return package not in ("", "__main__")
    file = Path(getattr(sys.modules.get(module or ""), "__file__", None) or "")
    # An aliased module is in a package of another name.
    locations = [path for path in (file, *file.parents) if path.name.partition(".")[0] == package]
    return any(map(_is_installed, locations or [file]))


def _find_module_paths(name: str) -> list[Path]:
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # The module was created at run time.
        return []
    return list(map(Path, spec.submodule_search_locations or [spec.origin or ""])) if spec else []


def _list_source_files(name: str, location: Path) -> dict[str, Path]:
    files = {f"{name}.py": location} if location.suffix == ".py" else {}
    for file in sorted(location.rglob("*.py")) if location.is_absolute() else ():
        relative_path = file.relative_to(location)
        if all(part.isidentifier() for part in relative_path.parent.parts):
            files[f"{name}/{relative_path.as_posix()}"] = file
    return files


@functools.cache
def _is_installed(location: Path) -> bool:
    """Whether an installer wrote the top-level module or package at `location`.

    An editable install leaves the source in the user's tree, and at most links to it. No metadata
    beside that source lists it as installed.
    """
    if not location.name:  # A built-in or frozen module.
        return False
    location = Path(os.path.realpath(location))
    directory = location.parent
    if not _INSTALL_DIRECTORIES.isdisjoint(location.parts) or directory.suffix == ".egg":
        return True
    with suppress(OSError):
        installed = _list_installed_modules(directory, directory.stat().st_mtime_ns)
        return location.name.partition(".")[0] in installed
    return False


@functools.cache
def _list_installed_modules(directory: Path, modified_ns: int) -> set[str]:
    """Returns the top-level names installed in `directory`. `modified_ns` invalidates the cache."""
    names: set[str] = set()
    for metadata in directory.glob("*-info"):
        project, _, version = metadata.stem.partition("-")
        if metadata.suffix == ".dist-info" and (record := read_optional_text(metadata / "RECORD")):
            rows = filter(None, csv.reader(record.splitlines()))
            names.update(row[0].partition("/")[0].partition(".")[0] for row in rows)
        # A build leaves NAME.egg-info in the source tree. Only an install adds the version to it.
        elif (metadata / "INSTALLER").exists() or (metadata.suffix == ".egg-info" and version):
            top_level_names = read_optional_text(metadata / "top_level.txt").splitlines()
            names.update(top_level_names or [project, project.lower()])
    return names
