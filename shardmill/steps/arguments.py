"""Checks the arguments of the built-in steps' constructors."""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, cast, dataclass_transform

import pydantic

from shardmill.core.errors import UsageError, format_suggestion


class ArgumentError(UsageError, ValueError):
    """An argument of `Recipe` or of a step is invalid.

    `validation_error` lets a caller report the same problems at a flag or a line of a file.
    """

    def __init__(self, message: str, validation_error: pydantic.ValidationError | None = None):
        super().__init__(message)
        self.validation_error = validation_error


def check_arguments[T: type](step_class: T) -> T:
    """Makes the dataclass `step_class` raise `ArgumentError` for any invalid call.

    If the class sets `takes_variadic`, its last argument may also be given item by item, as in
    `Reshape("x", 2, 3)`. `keyword_items` maps further keywords to the indices of those items.
    """
    initialize = step_class.__init__  # type: ignore[misc]
    names = [field.name for field in dataclasses.fields(step_class)]
    signature = inspect.signature(step_class)

    @functools.wraps(initialize)
    def initialize_checked(self: Any, /, *args: Any, **kwargs: Any) -> None:
        usage = f"{step_class.__name__}({', '.join(names)})"
        last_args = args[len(names) - 1 :]
        # Only scalars are packed: two tuples could be two axes or two alternatives.
        are_scalars = len(last_args) > 1 and not any(isinstance(a, tuple | list) for a in last_args)
        if are_scalars and getattr(step_class, "takes_variadic", False):
            args = (*args[: len(names) - 1], last_args)
        keyword_items: Mapping[str, int] = getattr(step_class, "keyword_items", {})
        if unknown := kwargs.keys() - {*names, *keyword_items}:
            hint = format_suggestion(min(unknown), [*names, *keyword_items])
            raise ArgumentError(f"{usage} has no parameter '{min(unknown)}'.{hint}")
        if keywords := [name for name in keyword_items if name in kwargs]:
            items = {keyword_items[name]: kwargs.pop(name) for name in keywords}
            if len(items) < len(keywords) or len(args) >= len(names) or names[-1] in kwargs:
                raise ArgumentError(f"{usage} got '{names[-1]}' twice: remove '{keywords[-1]}'.")
            kwargs[names[-1]] = tuple(map(items.get, range(max(keyword_items.values()) + 1)))
        is_collection = bool(args) and isinstance(args[0], Mapping | list | tuple | set)
        if names[0] == "feature" and (is_collection or len(args) > len(names) == 1):
            problem = "takes the name of one feature. Add a step for each feature."
            raise ArgumentError(f"{usage} {problem}")
        try:
            arguments = signature.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{usage}: {error}.") from None
        try:
            initialize(self, **arguments)
        except pydantic.ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            message = f"{usage}: invalid {name} {arguments[name]!r}: {describe_problem(error)}."
            raise ArgumentError(message, error) from None

    step_class.__init__ = initialize_checked  # type: ignore[misc]
    return step_class


@dataclass_transform(frozen_default=True)
def define_step[T](step_class: type[T]) -> type[T]:
    """Makes `step_class` a frozen pydantic dataclass with checked arguments."""
    return cast(type[T], check_arguments(pydantic.dataclasses.dataclass(frozen=True)(step_class)))


def describe_problem(error: pydantic.ValidationError) -> str:
    """Returns the first problem in `error`, without its location."""
    problem = error.errors()[0]
    if problem["type"] == "missing":
        return "too few items"
    return problem["msg"].removeprefix("Value error, ").replace("Input should be", "expected")
