"""The step registry, and the notation of YAML and manifests: `{cast: {image: float32}}`."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, takewhile
from typing import Annotated, Any

import pydantic
from pydantic_core import to_jsonable_python

from shardmill.core.errors import format_feature_hint, format_suggestion
from shardmill.core.registry import Registry
from shardmill.steps.arguments import describe_problem
from shardmill.steps.base import SingleFeatureStep, Step
from shardmill.steps.images import DecodeImage, Resize
from shardmill.steps.lineage import get_source_name

BUILT_IN_STEPS = {
    "cast": "shardmill.steps.array_ops:Cast",
    "clip": "shardmill.steps.array_ops:Clip",
    "decode_image": "shardmill.steps.images:DecodeImage",
    "drop": "shardmill.steps.array_ops:Drop",
    "expect_dtype": "shardmill.steps.validators:ExpectDtype",
    "expect_finite": "shardmill.steps.validators:ExpectFinite",
    "expect_shape": "shardmill.steps.validators:ExpectShape",
    "finite": "shardmill.steps.validators:Finite",
    "in_range": "shardmill.steps.validators:InRange",
    "min_nonzero": "shardmill.steps.validators:MinNonzero",
    "rename": "shardmill.steps.array_ops:Rename",
    "reshape": "shardmill.steps.array_ops:Reshape",
    "resize": "shardmill.steps.images:Resize",
    "slice": "shardmill.steps.array_ops:Slice",
    "transpose": "shardmill.steps.array_ops:Transpose",
}

STEPS: Registry[Any] = Registry("shardmill.steps", BUILT_IN_STEPS)
"""Dataclasses that implement `Step`, by lower-case name. A `SingleFeatureStep` is written
`[FEATURE, ...]`, or with one more field `{FEATURE: ARGUMENT}`. If it sets `takes_options`, ARGUMENT
may be a mapping of its other fields. Any other step is a mapping of all its fields."""


def _parse_step(entry: Any) -> list[Step]:
    """Parses one entry of the recipe key `steps` into one step for each feature that it names."""
    if isinstance(entry, type) and hasattr(entry, "can_filter"):
        raise ValueError(f"expected a step, found its class: call {entry.__name__}(...)")
    if isinstance(entry, Step):
        return [entry]
    if callable(entry):
        raise ValueError("wrap a function in shardmill.Map, Filter, FlatMap or MapBatch")
    if not isinstance(entry, Mapping) or len(entry) != 1:
        raise ValueError("expected one step, such as '- cast: {image: float32}'")
    ((name, body),) = entry.items()
    if name == "python":
        raise ValueError("YAML runs no code: write the recipe as a Python file")
    if (step_class := STEPS.get(str(name).lower())) is None:
        hint = format_feature_hint(str(name)) or format_suggestion(name, STEPS)
        raise ValueError(f"'{name}' is not a step.{hint} The steps are: {', '.join(STEPS)}")
    if not dataclasses.is_dataclass(step_class):
        raise ValueError(f"'{name}' is registered as {step_class!r}, which is not a dataclass")
    return list(_build_steps(name, step_class, body))


_ENTRIES = pydantic.TypeAdapter(list[Annotated[Any, pydantic.AfterValidator(_parse_step)]])


def parse_steps(entries: Any, recipe: pydantic.ValidationInfo | None) -> tuple[Step, ...]:
    """A `ValidationError` gives the index of the invalid entry. `recipe` has the image modes."""
    steps: list[Step] = []
    for step in chain.from_iterable(_ENTRIES.validate_python(entries)):
        if isinstance(step, Resize):
            _validate_boxes(step, steps)
        is_default = isinstance(step, Resize) and not step.interpolation
        if (
            is_default
            and _get_image_mode(step.feature, steps, recipe.data if recipe else {}) == "index"
        ):
            step = dataclasses.replace(step, interpolation="nearest")
        steps.append(step)
    return tuple(steps)


def _validate_boxes(step: Resize, preceding_steps: Sequence[Any]) -> None:
    """Raises if an adjacent resize of another feature has already scaled one of `step.boxes`."""
    for other in takewhile(lambda other: isinstance(other, Resize), reversed(preceding_steps)):
        if other.feature != step.feature and (names := {*other.boxes} & {*step.boxes}):
            raise ValueError(
                f"resize would scale the boxes '{min(names)}' twice, with '{other.feature}' and "
                f"with '{step.feature}'. List them in 'boxes' of only one feature"
            )


def _get_image_mode(name: str, steps: list[Step], keys: Mapping[str, Any]) -> Any:
    """The mode that the recipe `keys` and `steps` give to the feature `name` after `steps`."""
    for index, step in enumerate(steps):
        if isinstance(step, DecodeImage) and step.feature == get_source_name(steps[index:], name):
            return step.mode
    origins = keys.get("features")
    origin = origins.get(get_source_name(steps, name)) if isinstance(origins, dict) else None
    return getattr(origin, "image_mode", None) or keys.get("image_mode")


def _has_short_form(step_class: Any) -> bool:
    is_short = len(dataclasses.fields(step_class)) <= 2 or hasattr(step_class, "takes_options")
    return issubclass(step_class, SingleFeatureStep) and is_short


def _build_steps(name: str, step_class: Any, body: Any) -> Iterator[Step]:
    if not _has_short_form(step_class):
        try:
            yield step_class(**body)
        except TypeError as error:
            fields = ", ".join(f"{field.name}: ..." for field in dataclasses.fields(step_class))
            raise ValueError(f"expected '{name}: {{{fields}}}' ({error})") from None
        return
    arguments, takes_options = (
        dataclasses.fields(step_class)[1:],
        hasattr(step_class, "takes_options"),
    )
    is_optional = not arguments or (takes_options and arguments[0].default is None)
    if arguments and isinstance(body, Mapping):
        calls = [tuple(pair) for pair in body.items()]
    elif is_optional and isinstance(body, str | list):
        calls = [(feature,) for feature in ([body] if isinstance(body, str) else body)]
    else:
        form = f"{{FEATURE: {arguments[0].name.upper()}}}" if arguments else "[FEATURE, ...]"
        raise ValueError(f"expected '{name}: {form}'")
    for call in calls:
        try:
            if takes_options and isinstance(call[-1], Mapping):
                yield step_class(call[0], **{str(key): value for key, value in call[1].items()})
            else:
                yield step_class(*call)
        except ValueError as error:
            problem: object = getattr(error, "validation_error", None) or error
            if isinstance(problem, pydantic.ValidationError):
                problem = describe_problem(problem)
            raise ValueError(f"{name} of '{call[0]}' got {call[-1]!r}: {problem}") from None


def format_step(step: Any) -> dict[str, Any] | None:
    """The inverse of `parse_steps`, or None for a step that is not registered."""
    if (name := STEPS.find_name(type(step))) is None:
        return None
    if not _has_short_form(type(step)):
        return {name: to_jsonable_python(dataclasses.asdict(step))}
    if hasattr(step, "takes_options"):
        options = to_jsonable_python(dataclasses.asdict(step))
        return {name: {options.pop("feature"): options}}
    feature, *argument = dataclasses.astuple(step)
    return {name: {feature: to_jsonable_python(argument[0])} if argument else feature}
