"""Cuts each level of a StyleGAN dataset into the uncompressed parts that ALAE's loader opens."""

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import partial
from typing import Annotated, Any, Self

import pydantic
from pydantic import AfterValidator

from shardmill import storage
from shardmill.beam_pipelines.reshard import RESHARD
from shardmill.core.batch import Note
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.units import Count, format_count
from shardmill.dataset.manifest import find_manifest
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.recipe import Recipe, translate_recipe_errors
from shardmill.recipe.documents import read_yaml

_TYPO_SIMILARITY = 0.9
"""An override this similar to a field of `Config` is a typo. Any other is a key of the trainer."""
_FIRST_REQUIRED_LEVEL = 2
_FIXED_FLAGS = (
    "records_per_shard num_shards shard_size compression compression_level name_template "
    "format split group_by split_by root shuffle max_invalid limit append"
)
"""The shared flags whose values ALAE's loader determines."""
_PLACEHOLDER = re.compile(r"%(0[1-9]|)[diu]")


def _require_placeholders(count: int, description: str) -> AfterValidator:
    def validate_path(text: str) -> str:
        parts = _PLACEHOLDER.split(text.replace("%%", ""))
        if len(parts) != 2 * count + 1 or "%" in "".join(parts):
            raise ValueError(f"expected a path with {description}")
        return text

    return AfterValidator(validate_path)


class Config(pydantic.BaseModel, frozen=True):
    """The keys under `DATASET` that this pipeline reads."""

    FFHQ_SOURCE: Annotated[str, _require_placeholders(1, "%02d for the level")]
    PATH: Annotated[str, _require_placeholders(2, "%02d for the level, then %03d for the part")]
    SIZE: Count = 70000
    PART_COUNT: Count = 1
    MAX_RESOLUTION_LEVEL: Annotated[int, pydantic.Field(ge=0, le=30)] = 10

    @pydantic.model_validator(mode="after")
    def _validate_part_count(self) -> Self:
        if self.SIZE < self.PART_COUNT:
            raise ValueError(f"SIZE, {self.SIZE}, is less than PART_COUNT, {self.PART_COUNT}")
        return self


def _escape_literal(text: str) -> str:
    """Converts literal text from `%` syntax to `str.format` syntax."""
    return text.replace("%%", "%").replace("{", "{{").replace("}", "}}")


def load_config(path: str, overrides: Sequence[str] = ()) -> Config:
    """Reads a YAML config. `overrides` are pairs of a key, such as `DATASET.SIZE`, and a value."""
    content = read_yaml(path)
    values: Any = content.get("DATASET", {}) if isinstance(content, dict) else None
    if not isinstance(values, dict):
        raise UsageError(f"{path}: expected 'DATASET:', with lines of 'KEY: value' below it.")
    if len(overrides) % 2:
        raise UsageError(f"Overrides are pairs of a key and a value, and '{overrides[-1]}' is odd.")
    field_by_key = {f"DATASET.{name}": name for name in Config.model_fields}
    overridden = {}
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        qualified_key = key.upper() if "." in key else f"DATASET.{key.upper()}"
        if key in field_by_key:
            overridden[field_by_key[key]] = value
        elif matches := get_close_matches(qualified_key, field_by_key, 1, _TYPO_SIMILARITY):
            raise UsageError(f"There is no key {key}. Did you mean '{matches[0]}'?")

    def format_location(location: Sequence[str | int]) -> str:
        key = ".".join(["DATASET", *map(str, location[:1])])
        return key if location and location[0] in overridden else f"{path}: {key}"

    with translate_recipe_errors(format_location):
        return Config.model_validate(values | overridden)


def _build_recipe(config: Config) -> Recipe:
    """Each level is a split."""
    before, level_width, middle, part_width, after = _PLACEHOLDER.split(config.PATH)
    directory, name = posixpath.split(before)
    prefix, middle, suffix = map(_escape_literal, (name, middle, after))
    with translate_recipe_errors(lambda _: "DATASET.PATH"):
        return RESHARD.updated(
            pipeline="pyramid",
            split_inputs={f"{level:{level_width}d}": path for level, path in _list_levels(config)},
            output=directory.replace("%%", "%") or ".",
            name_template=f"{prefix}{{split}}{middle}{{index:{part_width}d}}{suffix}",
            records_per_shard=config.SIZE // config.PART_COUNT,
            compression="none",
            review=partial(_validate_counts, config),
        )


def _list_levels(config: Config) -> Iterator[tuple[int, str]]:
    max_level = config.MAX_RESOLUTION_LEVEL
    for level in range(max_level + 1):
        if storage.file_exists(path := storage.make_absolute(config.FFHQ_SOURCE % level)):
            yield level, path
        elif level >= min(_FIRST_REQUIRED_LEVEL, max_level):
            raise ShardmillError(
                f"There is no file {path} for level {level}. Check DATASET.FFHQ_SOURCE, and "
                f"DATASET.MAX_RESOLUTION_LEVEL, which is {max_level}."
            )


def _validate_counts(config: Config, counts: Mapping[str, int]) -> Iterator[Note]:
    source = config.FFHQ_SOURCE
    files = [f"{source % int(key)} has {format_count(n, 'record')}" for key, n in counts.items()]
    count, *other_counts = set(counts.values())
    if other_counts:
        raise ShardmillError(
            "The levels differ in length, so their records are not the same images. "
            "Copy or write the short ones again.\n  " + "\n  ".join(files)
        )
    if count < config.SIZE:
        raise ShardmillError(
            f"DATASET.SIZE is {config.SIZE:,}, but {files[0]}. Set DATASET.SIZE to {count}."
        )
    if surplus_count := count - config.SIZE // config.PART_COUNT * config.PART_COUNT:
        yield Note(
            f"the trainer opens {format_count(config.PART_COUNT, 'part')}, and so will not see "
            f"{format_count(surplus_count, 'record')} at the end of each level"
        )


def _validate_existing_parts(output: str, new: Recipe) -> None:
    """Raises if `output` holds parts with other inputs and names, which --overwrite must not delete."""
    old = find_manifest(storage.make_absolute(output))
    if old is None or old.pipeline != new.pipeline:
        return
    sources = {path for paths in old.recipe.get("split_inputs", {}).values() for path in paths}
    new_sources = (path for paths in new.split_inputs.values() for path in paths)
    if old.recipe.get("name_template") != new.name_template and sources.isdisjoint(new_sources):
        raise UsageError(
            f"{output} holds the parts of another config, such as {old.shards[0].name}, and a "
            "directory holds one dataset. Give DATASET.PATH a directory of its own."
        )


def main(argv: list[str]) -> int:
    parser = PipelineParser("pyramid", __doc__)
    add = parser.add_argument
    add("--config_file", required=True, metavar="FILE", help="ALAE's YAML config")
    parser.add_positionals("[KEY VALUE]...", "overrides, such as DATASET.PART_COUNT 8")
    add("--set", metavar="KEY=VALUE,...", action="append", help="config overrides, as a flag")
    add("--output", metavar="DIR", help="in place of the directory of DATASET.PATH")
    parser.add_shared_flags(without=_FIXED_FLAGS.split())
    flags, beam_flags = parser.parse_flags(argv)
    overrides = flags.pop("words")
    for value in flags.pop("set", []):
        for pair in re.split(r",(?=[\w.]+=)", value):
            overrides += pair.split("=", 1)
    config = load_config(flags.pop("config_file"), overrides)
    recipe = _build_recipe(config)
    _validate_existing_parts(str(flags.get("output", recipe.output)), recipe)
    run_command(recipe, flags, beam_flags)
    return 0


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.pyramid")
