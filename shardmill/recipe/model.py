"""`Recipe`, the public schema of a conversion. Flags, YAML and Python all build this model."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import pydantic
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    InstanceOf,
    PlainValidator,
    Tag,
)

from shardmill.core.batch import Note
from shardmill.core.errors import format_feature_hint, format_suggestion
from shardmill.core.features import Encoding
from shardmill.core.statistics import Statistics
from shardmill.core.units import AnyCase, AnyPath, Count, Listed, Size, UnitFraction, parse_fraction
from shardmill.engine.naming import DEFAULT_TEMPLATE, TRAIN, NameTemplate
from shardmill.output_formats.base import Sink, parse_sink
from shardmill.output_formats.tfrecord.blocks import Compression
from shardmill.recipe.documents import Location
from shardmill.recipe.flags import FLAGS, Flag
from shardmill.sources.base import Source
from shardmill.sources.join import Join, JoinColumn
from shardmill.sources.layout import Layout, Names, Origin
from shardmill.steps import FlatMap, Step
from shardmill.steps.arguments import ArgumentError
from shardmill.steps.normalization import Normalization
from shardmill.steps.notation import parse_steps

GROUP_LEVELS = ("sample", "file", "group")
SHARD_CHOICES = ("records_per_shard", "num_shards", "shard_size")

_NESTED_KEYS = {
    "normalize": Normalization.model_fields,
    "features": Origin.model_fields,
    "window": ("from", "offsets"),
    "join": Join.model_fields | JoinColumn.model_fields,
}
_SPLIT_KEYS = ("split", "keep_splits", "folds")
_SPLIT_METHODS = ("hash", "order")
_EXCLUSIVE_KEYS = (
    SHARD_CHOICES,
    _SPLIT_KEYS,
    ("input", "split_inputs"),
    ("overwrite", "append"),
    ("format", "shard_format"),
)
"""Sets of mutually exclusive keys. Overriding one key removes the others of its set."""
_CONFLICTING_KEYS = (*_EXCLUSIVE_KEYS, ("limit", "append"), ("split_inputs", *_SPLIT_KEYS))


def _parse_shares(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    pairs = [item.split("=") for item in value.split(",")]
    if any(len(pair) != 2 for pair in pairs) or len({p[0].strip() for p in pairs}) < len(pairs):
        raise ValueError(
            "expected a share for each name, such as train=0.8,test=0.2 "
            "(for data that is split already, use keep_splits)"
        )
    return {name.strip(): share for name, share in pairs}


def _validate_share_sum(shares: dict[str, float]) -> dict[str, float]:
    if shares and abs(sum(shares.values()) - 1) > 1e-6:
        raise ValueError(f"the shares add up to {sum(shares.values()):g}, not 1")
    return shares


def _has_values(split: Any) -> bool:
    return isinstance(split, Mapping) and any(isinstance(v, list | tuple) for v in split.values())


def _parse_split_by(value: Any) -> Any:
    return value.lower() if str(value).lower() in _SPLIT_METHODS else value


def _parse_normalizations(value: Any) -> Any:
    """Parses the forms of the flag: `x`, `x:AXIS` and `x:all`."""
    if not isinstance(value, str | list | tuple):
        return value
    result: dict[str, Any] = {}
    for item in [value] if isinstance(value, str) else value:
        name, _, axis = str(item).rpartition(":")
        if axis == "all" and name:
            given: dict[str, Any] = {name: {"per_element": True}}
        elif name and not axis.strip("-,0123456789"):
            given = {name: {"axis": axis}}
        else:
            given = {feature.strip(): {} for feature in str(item).split(",")}
        for name, options in given.items():
            if result.setdefault(name, options) != options:
                raise ValueError(f"'{name}' is given twice, in different ways")
    return result


def _parse_seed(value: Any) -> Any:
    """Maps true to the seed 0, and false to no shuffle."""
    return {"true": 0, "yes": 0, "false": None, "no": None}.get(str(value).lower(), value)


def _parse_max_invalid(value: Any) -> str:
    amount, is_percentage = parse_fraction(value), str(value).strip().endswith("%")
    if amount < 0 or (amount > 1 if is_percentage else amount.denominator != 1):
        raise ValueError("expected a number of samples, or a percentage such as 1%")
    return f"{float(amount * 100):g}%" if is_percentage else str(amount)


_OneOrMany = BeforeValidator(lambda glob: [glob] if isinstance(glob, str | os.PathLike) else glob)
Path = Annotated[str, AnyPath, Field(min_length=1)]
Globs = Annotated[tuple[Path, ...], _OneOrMany]
SplitName = Annotated[str, Field(pattern=r"^\w[\w.-]*$", max_length=64)]
Shares = Annotated[dict[SplitName, UnitFraction], BeforeValidator(_parse_shares)]
Split = Annotated[
    Annotated[Shares, AfterValidator(_validate_share_sum), Tag("shares")]
    | Annotated[dict[SplitName, Names], Tag("values")],
    Discriminator(lambda split: "values" if _has_values(split) else "shares"),
]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Recipe(Layout):
    """Source, steps, splits, normalisation and output. `docs/recipes.md` describes each key."""

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)

    input: Globs = ()
    split_inputs: dict[SplitName, Globs] = {}
    root: Path | None = None
    order: Annotated[Literal["natural", "plain"], AnyCase] = "natural"
    source: InstanceOf[Source] | None = None
    """Replaces the keys of `Layout` with a custom source."""
    join: Join | None = None

    steps: Annotated[Sequence[Step], PlainValidator(parse_steps)] = ()
    deduplicate: Names = ()
    fixed_shapes: bool = False
    max_invalid: Annotated[str, BeforeValidator(_parse_max_invalid)] = "0"
    never_skip: bool = False
    """Requires `max_invalid` to be 0, for outputs that must be complete."""
    limit: Count | None = None
    review: Callable[[Mapping[str, int]], Iterable[Note]] | None = None
    """Called with the sample count of each split before the write stage. It may raise."""

    split: Split = {}
    """The share of each split, or its values of `split_by`."""
    folds: Annotated[int, Field(ge=2, le=1000)] | None = None
    keep_splits: Annotated[tuple[SplitName, ...], Listed] = ()
    split_by: Annotated[str, BeforeValidator(_parse_split_by)] = "hash"
    """`hash`, `order`, or a feature or part."""
    stratify: str | None = None
    fit_splits: Annotated[tuple[SplitName, ...], Listed] = ()
    group_by: str | None = None
    shuffle: Annotated[Seed | None, BeforeValidator(_parse_seed)] = None

    normalize: Annotated[dict[str, Normalization], BeforeValidator(_parse_normalizations)] = {}
    statistics: Path | Callable[[], Mapping[str, Statistics]] | None = None

    output: Path | None = None
    encodings: dict[str, Annotated[Encoding, AnyCase]] = {}
    records_per_shard: Count | None = None
    num_shards: Count | None = None
    shard_size: Size | None = None
    compression: Annotated[Compression, AnyCase] = "gzip"
    compression_level: Annotated[int, Field(ge=1, le=9)] | None = None
    name_template: str | None = None
    format: Annotated[InstanceOf[Sink] | None, BeforeValidator(parse_sink)] = None
    shard_format: Annotated[InstanceOf[Sink] | None, BeforeValidator(parse_sink)] = None
    """The same as `format`. Manifests record either under this name."""
    side_files: Callable[[Mapping[str, Statistics]], Mapping[str, bytes]] | None = None
    """Returns additional files for the dataset directory, given the statistics."""

    pipeline: str = "convert"
    workers: Annotated[int, Field(ge=1, le=1024)] | None = None
    overwrite: bool = False
    append: bool = False

    @staticmethod
    def list_flags() -> Iterable[tuple[str, Flag]]:
        return FLAGS.items()

    @pydantic.model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        for exclusive_keys in _CONFLICTING_KEYS:
            if len(given := [name for name in exclusive_keys if getattr(self, name)]) > 1:
                raise ValueError(f"give only one of {' and '.join(given)}")
        if self.never_skip and parse_fraction(self.max_invalid):
            raise ValueError(f"{self.pipeline} never skips a sample, so max_invalid must be 0")
        if self.compression == "none" and self.compression_level:
            raise ValueError("compression_level has no meaning with compression none")
        if self.compression == "none" and self.template.text.lower().endswith(".gz"):
            raise ValueError("name_template ends in .gz, but compression is none. Drop the .gz")
        if (
            self.sink
            and self.sink.codec == "zstd"
            and (
                (self.compression == "gzip" and "compression" in self.model_fields_set)
                or (self.name_template or "").lower().endswith(".gz")
            )
        ):
            raise ValueError("Parquet uses zstd, so omit compression gzip and .gz in name_template")
        if sum(isinstance(step, FlatMap) for step in self.steps) > 1:
            raise ValueError("a recipe takes one FlatMap: join the two functions into one")
        return self

    @pydantic.model_validator(mode="after")
    def _validate_name_template(self) -> Self:
        try:
            self.template.validate_splits(self.splits)
        except ValueError as error:
            raise ValueError(f"name_template '{self.name_template}': {error}") from None
        fields = self.template.fields
        if "stem" in fields and self.shuffle is not None:
            raise ValueError("a shuffle mixes the files, so name_template cannot use {stem}")
        if "stem" in fields and "index" not in fields and any(map(vars(self).get, SHARD_CHOICES)):
            raise ValueError("name_template needs {index} to cut a file into several shards")
        if self.append and "count" in fields:
            raise ValueError("append never renames old shards, so name_template cannot use {count}")
        return self

    @pydantic.model_validator(mode="after")
    def _validate_split_keys(self) -> Self:
        if self.keep_splits and (self.group_by or self.split_by == "order"):
            raise ValueError("keep_splits moves no sample, so it takes no group_by or split_by")
        if self.split_by == "order" and self.append:
            raise ValueError("append cannot keep a split by order: new files would move its cuts")
        if self.split_by == "order" and self.group_by not in (None, *GROUP_LEVELS):
            raise ValueError("a split by order can be grouped by sample, file or group only")
        if self.stratify and (self.split_by != "hash" or not self.shares):
            raise ValueError("stratify needs folds or a split by shares, and no split_by")
        for name in (name for name in self.fit_splits if name not in self.splits):
            raise ValueError(
                f"fit_splits names '{name}', but the splits are {', '.join(self.splits)}"
            )
        if self.normalize and not (self.statistics or self.fit_splits or TRAIN in self.splits):
            raise ValueError(
                f"statistics come from the split named '{TRAIN}', and there is none. "
                "Rename a split, list others in fit_splits, or set statistics to an earlier dataset"
            )
        return self

    @pydantic.model_validator(mode="after")
    def _validate_window_splits(self) -> Self:
        if self.window and self.group_by == "sample":
            raise ValueError("windows share rows, so group_by sample would leak between splits")
        splits_files = self.split_inputs or (self.keep_splits and not self.split_values)
        if self.concat and (splits_files or self.group_by in GROUP_LEVELS):
            raise ValueError(
                "with concat the files are one series, so split it by order, a feature or a part"
            )
        if self.concat and self.append:
            raise ValueError("append cannot extend a concat: new files would change old windows")
        return self

    @pydantic.model_validator(mode="after")
    def _validate_split_values(self) -> Self:
        if self.split_by in _SPLIT_METHODS:
            if _has_values(self.split):
                raise ValueError("split lists values, so split_by must name their feature or part")
            return self
        if not (pairs := self.split_values):
            raise ValueError(
                f"split_by '{self.split_by}' is neither hash nor order."
                f"{format_suggestion(self.split_by, _SPLIT_METHODS)} For a feature or a part, list "
                "its values, as in 'keep_splits: [train, test]' or 'split: {train: [1, 2], test: [3]}'"
            )
        if self.group_by:
            raise ValueError("a split by value moves no sample, so it takes no group_by")
        splits_by_value = dict(pairs)
        for value, split in pairs:
            if (other := splits_by_value[value]) != split:
                raise ValueError(f"split lists '{value}' for both {split} and {other}")
        return self

    if not TYPE_CHECKING:  # Type checkers keep the signature that the fields give.

        def __init__(self, /, *args: Any, **keys: Any) -> None:
            if args:
                raise ArgumentError("Recipe takes only keyword arguments, as in Recipe(input=...).")
            with translate_recipe_errors():
                super().__init__(**keys)

        # `model_validate` then bypasses `__init__`, and keeps the location of each problem.
        __init__.__pydantic_base_init__ = True

        def __setattr__(self, name: str, value: Any) -> None:
            with translate_recipe_errors():
                super().__setattr__(name, value)

    @property
    def splits(self) -> list[str]:
        if self.folds:
            return [f"fold{index}" for index in range(self.folds)]
        return list(self.split or self.split_inputs or dict.fromkeys(self.keep_splits) or [TRAIN])

    @property
    def shares(self) -> tuple[float, ...]:
        if self.folds:
            return (1 / self.folds,) * self.folds
        return tuple(share for share in self.split.values() if not isinstance(share, tuple))

    @property
    def split_values(self) -> list[tuple[str, str]]:
        """Each value of `split_by` with its split. Empty for a split by hash or by order."""
        if self.split_by in _SPLIT_METHODS:
            return []
        lists = {name: values for name, values in self.split.items() if isinstance(values, tuple)}
        lists |= {name: (name,) for name in self.keep_splits}
        return [(value, name) for name, values in lists.items() for value in values]

    @property
    def sink(self) -> Sink | None:
        return self.format or self.shard_format

    @property
    def template(self) -> NameTemplate:
        suffix = ".gz" if self.compression == "gzip" else ""
        return NameTemplate(self.name_template or DEFAULT_TEMPLATE + suffix)

    def updated(self, **changes: Any) -> Self:
        """Returns a validated copy with `changes`. A truthy key replaces the keys that it excludes."""
        replaced = {key for keys in _EXCLUSIVE_KEYS if any(map(changes.get, keys)) for key in keys}
        current = {name: getattr(self, name) for name in self.model_fields_set - replaced}
        with translate_recipe_errors():
            return self.model_validate(current | changes)


@contextmanager
def translate_recipe_errors(
    format_location: Callable[[Location], str] = lambda location: "".join(map(str, location[:1])),
) -> Iterator[None]:
    """Raises `ArgumentError`, with a line for each problem, in place of pydantic's error."""
    try:
        yield
    except (pydantic.ValidationError, ArgumentError) as error:
        report = error.validation_error if isinstance(error, ArgumentError) else error
        if report is None:
            raise
        # A value that fits no member of a union is reported once for each: keep the deepest.
        problems: dict[str, str] = {}
        for detail in sorted(report.errors(), key=lambda detail: -len(detail["loc"])):
            location = format_location(detail["loc"])
            problems.setdefault(location, _format_problem(detail))
        lines = [f"{location}: {text}" if location else text for location, text in problems.items()]
        raise ArgumentError("\n".join(lines), report) from None


def _format_problem(detail: Any) -> str:
    location, value = detail["loc"], detail["input"]
    if detail["type"] == "extra_forbidden":
        key, keys = str(location[-1]), _NESTED_KEYS.get(location[0], Recipe.model_fields)
        hint = format_feature_hint(key) if len(location) == 1 else ""
        return f"there is no key '{key}'.{hint or format_suggestion(key, keys)}"
    if detail["type"] == "frozen_instance":
        return f"a Recipe is immutable. Use recipe.updated({location[0]}=...) for a changed copy."
    if detail["type"] == "model_type":  # pydantic's message names our class.
        found = "nothing" if value is None else value
        return f"expected a name, or lines of the form 'key: value', found {found}."
    message = str(detail["msg"]).removeprefix("Value error, ")
    message = message.replace("Input should be", "expected")
    if isinstance(value, str | int | float) and location:
        choices = message.split("'")[1::2] if detail["type"] == "literal_error" else []
        return f"{message}, found {value!r}.{format_suggestion(str(value), choices)}"
    return message.rstrip(".") + "."
