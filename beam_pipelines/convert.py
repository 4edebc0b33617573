"""Converts HDF5, numpy or image files to TFRecord shards, from flags or from a recipe."""

from shardmill.core.errors import UsageError
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.recipe import Recipe, load_recipe, translate_recipe_errors
from shardmill.steps import MinNonzero


def main(argv: list[str]) -> int:
    parser = PipelineParser("convert", __doc__)
    add = parser.add_recipe_flags("").add_argument
    add("--recipe", metavar="FILE", help="a YAML or Python recipe, which flags override")
    parser.add_recipe_flags("samples")
    add = parser.add_recipe_flags("values").add_argument
    description = "keep samples with that share of X non-zero"
    add("--min_nonzero", action="append", metavar="X=SHARE", help=description)
    parser.add_shared_flags()
    flags, beam_flags = parser.parse_flags(argv)
    recipe = load_recipe(flags.pop("recipe")) if "recipe" in flags else Recipe()
    for item in flags.pop("split_input", []):
        split, glob = _parse_pair("split_input", item)
        flags.setdefault("split_inputs", {}).setdefault(split, []).append(glob)
    if values := flags.pop("min_nonzero", []):
        recipe = _apply_min_nonzero(recipe, ",".join(values).split(","))
    run_command(recipe, flags, beam_flags)
    return 0


def _parse_pair(flag: str, item: str) -> tuple[str, str]:
    name, _, value = item.partition("=")
    if not (name and value):
        raise UsageError(f"--{flag}: expected NAME=VALUE, found '{item}'.")
    return name, value


def _apply_min_nonzero(recipe: Recipe, items: list[str]) -> Recipe:
    """Replaces the recipe's `MinNonzero` step of each feature in `items`, or appends one."""
    fractions = dict(_parse_pair("min_nonzero", item) for item in items)
    if len(fractions) < len(set(items)):
        raise UsageError(f"--min_nonzero: expected one share a feature, found {','.join(items)}.")
    with translate_recipe_errors(lambda _: "--min_nonzero"):
        filters = {name: MinNonzero(name, text) for name, text in fractions.items()}  # type: ignore[arg-type]
    steps = [filters.pop(s.feature, s) if isinstance(s, MinNonzero) else s for s in recipe.steps]
    return recipe.updated(steps=[*steps, *filters.values()])


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.convert")
