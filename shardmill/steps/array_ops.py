"""Steps that change a feature. Axes and indices are those of one sample."""

import contextlib
import math
from collections.abc import Iterator
from types import EllipsisType
from typing import Annotated, Any, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field

from shardmill.core.batch import Batch
from shardmill.core.features import Array, format_shape
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.units import Listed
from shardmill.steps.arguments import define_step
from shardmill.steps.base import (
    FeatureStep,
    SampleRejectedError,
    SingleFeatureStep,
    require_numbers,
)

_PORTABLE_TYPE_CODES = "?bhilqBHILQefdFD"
"""numpy's numeric types except the long doubles, which it also calls `f16`."""
_INDEX_ERROR = "expected numbers and ranges as in numpy, such as '..., :3'"


def _parse_dtype_name(value: Any) -> str:
    # In numpy's one-letter codes the case is the sign: `B` is uint8, and `b` int8.
    name = value.strip().lower() if isinstance(value, str) and len(value) > 1 else value
    with contextlib.suppress(TypeError, ValueError, SyntaxError):
        if name is not None and np.dtype(name).char in _PORTABLE_TYPE_CODES:
            return str(np.dtype(name).name)
    raise ValueError("expected a numeric dtype such as uint8 or float32")


DtypeName = Annotated[str, BeforeValidator(_parse_dtype_name)]


def _parse_index(text: str) -> tuple[int | slice | EllipsisType, ...]:
    def parse_item(item: str) -> int | slice | EllipsisType:
        if item == "...":
            return ...
        if ":" not in item:
            return int(item)
        bounds = slice(*(int(bound) if bound.strip() else None for bound in item.split(":")))
        bounds.indices(0)  # Raises for a step of 0.
        return bounds

    try:
        items = text.strip()[1:-1] if text.strip()[:1] + text.strip()[-1:] == "[]" else text
        return tuple(parse_item(item.strip()) for item in items.split(","))
    except (TypeError, ValueError):
        raise ValueError(_INDEX_ERROR) from None


def _format_index(index: Any) -> Any:
    """Converts an index of integers, slices and `...` to the text that the manifest records."""

    def format_item(item: Any) -> str:
        if isinstance(item, slice):
            bounds = [item.start, item.stop, *([] if item.step is None else [item.step])]
            return ":".join("" if bound is None else format_item(bound) for bound in bounds)
        if item is ...:
            return "..."
        if isinstance(item, int | np.integer) and not isinstance(item, bool):
            return str(item)
        raise ValueError(_INDEX_ERROR)

    if not isinstance(index, str):
        index = ", ".join(map(format_item, index if isinstance(index, tuple) else [index]))
    _parse_index(index)  # Validates it.
    return index


def _create_shape_error(values: Array, problem: str) -> SampleRejectedError:
    detail = f"has shape {format_shape(values.shape[1:])}, which {problem}"
    return SampleRejectedError(RejectionReason.WRONG_SHAPE, detail)


@define_step
class Slice(FeatureStep):
    """Indexes each sample as numpy would, such as with `"..., :3"` or `np.s_[..., :3]`."""

    index: Annotated[str, BeforeValidator(_format_index)]

    def transform_values(self, values: Array) -> Array:
        try:
            return values[(slice(None), *_parse_index(self.index))]
        except IndexError:
            raise _create_shape_error(values, f"cannot be indexed with [{self.index}]") from None


@define_step
class Transpose(FeatureStep):
    """Permutes the axes of each sample."""

    axes: Annotated[tuple[int, ...], Listed]
    takes_variadic: ClassVar[bool] = True

    def transform_values(self, values: Array) -> Array:
        try:
            return values.transpose(0, *(axis + (axis >= 0) for axis in self.axes))
        except ValueError:
            raise _create_shape_error(values, f"cannot be transposed by {self.axes}") from None


@define_step
class Reshape(FeatureStep):
    """Gives each sample a new shape, of which one size may be -1."""

    shape: Annotated[tuple[Annotated[int, Field(ge=-1)], ...], Listed]
    takes_variadic: ClassVar[bool] = True

    def transform_values(self, values: Array) -> Array:
        size = math.prod(values.shape[1:])
        try:
            shape = np.broadcast_to(False, size).reshape(self.shape).shape
        except ValueError:
            raise _create_shape_error(values, f"cannot be reshaped to {self.shape}") from None
        return values.reshape(len(values), *shape)


@define_step
class Cast(FeatureStep):
    """Changes the dtype. Floats may be rounded; any other change of value makes a sample invalid."""

    dtype: DtypeName

    @np.errstate(over="ignore", invalid="ignore")
    def transform_values(self, values: Array) -> Array:
        target = np.dtype(self.dtype)
        require_numbers(values, "biufc" if target.kind == "c" else "biuf")
        if target.kind in "fc" or np.can_cast(values.dtype, target):
            # The CPU's overflow flag saves a pass over the result.
            with contextlib.suppress(FloatingPointError), np.errstate(over="raise"):
                return values.astype(target, copy=False)
        result = values.astype(target)
        if target.kind in "fc":
            is_invalid = np.isinf(result) & np.isfinite(values)
        else:
            is_invalid = result != values
            if values.dtype.kind == "f" and target.kind != "b":
                # Some CPUs clamp 2.0**63 to the largest int64, which then compares equal.
                is_invalid |= values >= np.float64(np.iinfo(target).max + 1)
        if is_invalid.any():
            detail = f"has a value that {target} cannot hold"
            raise SampleRejectedError.from_mask(is_invalid, values, "does not fit", detail)
        return result


_Bound = int | Annotated[float, Field(allow_inf_nan=False)] | None


def _validate_bounds(bounds: tuple[_Bound, _Bound]) -> tuple[_Bound, _Bound]:
    low, high = bounds
    if (low is None and high is None) or (low is not None and high is not None and low > high):
        raise ValueError("expected [low, high] with low <= high, of which one may be null")
    return bounds


@define_step
class Clip(FeatureStep):
    """Limits values to the bounds, and keeps the dtype. NaN stays NaN."""

    bounds: Annotated[tuple[_Bound, _Bound], Listed, AfterValidator(_validate_bounds)]
    takes_variadic: ClassVar[bool] = True
    keyword_items: ClassVar[dict[str, int]] = {"low": 0, "high": 1}

    @np.errstate(over="ignore")
    def transform_values(self, values: Array) -> Array:
        require_numbers(values, "iuf")
        low, high = self.bounds
        if values.dtype.kind != "f":
            limits = np.iinfo(values.dtype)
            low = limits.min if low is None else max(math.ceil(low), limits.min)
            high = limits.max if high is None else min(math.floor(high), limits.max)
            if low > high:
                detail = f"is {values.dtype}, which has no value in {list(self.bounds)}"
                raise SampleRejectedError(RejectionReason.WRONG_DTYPE, detail)
        return np.asarray(np.clip(values, low, high))


@define_step
class Drop(SingleFeatureStep):
    """Removes a feature, such as one that only a filter needed."""

    @property
    def writes(self) -> frozenset[str]:
        return frozenset()

    def __call__(self, batch: Batch) -> Iterator[Batch]:
        arrays = dict(batch.arrays)
        column = arrays.pop(self.feature)
        yield Batch(arrays | dict.fromkeys(self.writes, column), batch.keys)


@define_step
class Rename(Drop):
    """Gives a feature another name."""

    to: Annotated[str, Field(min_length=1)]

    @property
    def writes(self) -> frozenset[str]:
        return frozenset([self.to])
