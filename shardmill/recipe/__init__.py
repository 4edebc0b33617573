"""The recipe schema, its loaders, and its compiler to `JobSpec`."""

from shardmill.recipe.loading import load_recipe
from shardmill.recipe.model import Recipe, translate_recipe_errors

__all__ = ["Recipe", "load_recipe", "translate_recipe_errors"]
