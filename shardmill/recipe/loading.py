"""Builds recipes from files, dicts and flags, and reports each error with its location."""

import os
import runpy
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardmill.core.errors import ShardmillError, UsageError
from shardmill.recipe.documents import Document
from shardmill.recipe.local_code import enable_sibling_imports
from shardmill.recipe.model import Recipe, translate_recipe_errors
from shardmill.steps.arguments import ArgumentError

RecipeLike = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def coerce_recipe(recipe: RecipeLike) -> Recipe:
    """Takes a recipe, a dict of its keys, or the path of a recipe file."""
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str | os.PathLike):
        return load_recipe(os.fspath(recipe))
    if not isinstance(recipe, Mapping):
        raise UsageError(
            "Expected a shardmill.Recipe, a dict of its keys or the path of a recipe file, "
            f"found {type(recipe).__name__}."
        )
    with translate_recipe_errors():
        return Recipe.model_validate(dict(recipe))


def load_recipe(path: str) -> Recipe:
    """Reads a YAML or JSON recipe, or runs a Python file that sets `recipe`."""
    if not path.lower().endswith(".py"):
        document = Document(path)
        with translate_recipe_errors(document.format_location):
            return Recipe.model_validate(document.content)
    if not Path(path).is_file():
        raise UsageError(f"{path}: there is no such file.")
    enable_sibling_imports(Path(path))
    # The functions of a file that is run by path are pickled by value, so any worker can load them.
    with translate_script_errors(path):
        recipe = runpy.run_path(path).get("recipe")
    if not isinstance(recipe, Recipe):
        raise UsageError(f"{path} must set a variable: recipe = shardmill.Recipe(...)")
    return recipe


def apply_flags(recipe: Recipe, flags: Mapping[str, Any]) -> Recipe:
    """Returns `recipe` with `flags` overriding the keys of the same names."""
    with translate_recipe_errors(lambda location: f"--{location[0]}" if location else ""):
        return recipe.updated(**flags)


@contextmanager
def translate_script_errors(path: str) -> Iterator[None]:
    """Reports an error in the user's Python file as one message, with its line."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ShardmillError) and not isinstance(error, ArgumentError):
            raise
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == path]
        location = f"{path}, line {lines[-1]}" if lines else path
        if isinstance(error, ArgumentError):
            raise UsageError(f"{location}: {error}") from None
        raise UsageError(f"{location}: {type(error).__name__}: {error}") from error
