"""Static analysis of steps: the source of a feature, and casts that a source can apply early."""

from collections.abc import Sequence
from itertools import takewhile

from shardmill.steps.array_ops import Cast, Rename
from shardmill.steps.base import Step
from shardmill.steps.validators import ExpectDtype, ExpectShape


def get_source_name(steps: Sequence[Step], name: str) -> str:
    """Returns the name that feature `name` has before `steps`. Ignores Python functions."""
    for step in reversed(steps):
        if isinstance(step, Rename) and step.to == name:
            name = step.feature
    return name


def list_float_casts(steps: Sequence[Step]) -> frozenset[str]:
    """The source's features that are cast to a float before any step depends on their dtype."""
    is_float: dict[str, bool] = {}
    for index, step in enumerate(takewhile(lambda step: step.reads is not None, steps)):
        if isinstance(step, Cast | ExpectDtype):
            name = get_source_name(steps[:index], step.feature)
            is_float.setdefault(name, isinstance(step, Cast) and step.dtype.startswith("float"))
    return frozenset(name for name in is_float if is_float[name])


def list_float32_casts(steps: Sequence[Step]) -> frozenset[str]:
    """The features that are cast to float32 before any step can observe their float64 values."""
    observed_names: set[str] = set()
    cast_names: set[str] = set()
    for step in takewhile(lambda step: step.reads is not None, steps):
        if isinstance(step, Cast) and step.dtype == "float32":
            cast_names |= step.reads - observed_names
        accepts_both = isinstance(step, ExpectDtype) and {"float32", "float64"} <= {*step.dtypes}
        if not (accepts_both or isinstance(step, ExpectShape)):
            observed_names |= step.writes.union(step.reads or ())
    return frozenset(cast_names)
