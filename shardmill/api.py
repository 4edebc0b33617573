"""The top-level functions. Each imports only what it needs, so reading does not import Beam."""

import re
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from shardmill.core.errors import ShardmillError

if TYPE_CHECKING:
    from shardmill.console.summary import Summary
    from shardmill.loaders.source_stream.stream import Stream
    from shardmill.recipe.loading import RecipeLike


def convert(
    recipe: "RecipeLike",
    *,
    beam_options: str | Sequence[str] = (),
    progress: bool = True,
    **overrides: Any,
) -> "Summary | None":
    """Writes the dataset that a recipe or recipe file describes. `overrides` replace its keys.

    With `workers=1` it runs in this process. Raises `ShardmillError` if the data or the run fails.
    Returns None if `beam_options` ask for a dry run, or not to wait for the job.
    """
    from shardmill.launcher.conversion import run_recipe
    from shardmill.recipe.loading import coerce_recipe

    recipe = coerce_recipe(recipe).updated(**overrides)
    if isinstance(beam_options, str):  # Beam would ignore it as a list of characters.
        beam_options = shlex.split(beam_options)
    try:
        return run_recipe(recipe, beam_options, silent=not progress, is_command=False)
    except ShardmillError as error:
        # Messages name command-line flags, which a Python caller passes as keywords.
        fields = type(recipe).model_fields
        if keywords := ", ".join(
            f"{name}={'True' if fields[name].annotation is bool else '...'}"
            for name in dict.fromkeys(re.findall(r"(?<![\w-])--(\w+)", str(error)))
            if name in fields
        ):
            error.add_note(f"In Python, flags are keyword arguments of convert: {keywords}")
        raise


def stream(recipe: "RecipeLike", split: str | None = None) -> "Stream":
    """Reads one split of `recipe` from its input files, without writing a dataset."""
    from shardmill.loaders.source_stream.stream import stream as open_stream

    return open_stream(recipe, split)
