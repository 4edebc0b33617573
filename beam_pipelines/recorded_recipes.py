"""Rebuilds the recipe of a dataset from its manifest."""

import importlib

from shardmill.dataset.manifest import Manifest
from shardmill.recipe import Recipe, translate_recipe_errors
from shardmill.sources.tfrecords.examples import ExampleSource

_PIPELINES_WITH_CUSTOM_STEPS = ("calorimeter", "pose")


def load_recorded_recipe(
    directory: str, manifest: Manifest, *, steps: bool = True
) -> Recipe | None:
    """Returns None if the recipe needs the user's code, which is never loaded from a manifest."""
    if manifest.pipeline in _PIPELINES_WITH_CUSTOM_STEPS:
        module = importlib.import_module(f"shardmill.beam_pipelines.{manifest.pipeline}")
        recipe: Recipe = module.get_recorded_recipe(manifest)
        return recipe
    recorded = manifest.recipe if steps else manifest.recipe | {"steps": []}
    if "reader" in recorded or any("python" in step for step in recorded.get("steps", ())):
        return None
    if "source" in recorded:
        if "examples" not in recorded["source"]:
            return None
        recorded = recorded | {"source": ExampleSource(**recorded["source"]["examples"])}
    # A source also records keys that are not in the schema, and reads them back itself.
    recorded = {key: value for key, value in recorded.items() if key in Recipe.model_fields}
    prefix = f"The recipe of {directory}"
    with translate_recipe_errors(lambda location: ": ".join([prefix, *map(str, location[:1])])):
        return Recipe.model_validate(recorded)
