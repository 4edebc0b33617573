"""Steps that change no value. Filters drop samples; expectations make them invalid."""

import math
from typing import Annotated, ClassVar

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from shardmill.core.features import Array, format_shape, get_dtype_name
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.units import Listed, UnitFraction
from shardmill.steps.arguments import define_step
from shardmill.steps.array_ops import DtypeName
from shardmill.steps.base import FeatureStep, SampleRejectedError, require_numbers


@define_step
class MinNonzero(FeatureStep):
    """Keeps samples in which at least the fraction `share` of the elements is non-zero."""

    share: UnitFraction
    can_filter: ClassVar[bool] = True

    def transform_values(self, values: Array) -> Array:
        require_numbers(values, "biufc")
        size = math.prod(values.shape[1:])
        if size < 2048:
            counts = np.count_nonzero(values, axis=tuple(range(1, values.ndim)))
        else:  # Without `axis`, numpy counts with SIMD.
            counts = np.array([np.count_nonzero(sample) for sample in values])
        fractions = counts / max(size, 1)
        if (is_rejected := fractions < self.share).any():
            limit = f"{self.share * 100:g}%"
            reason = f"{self.feature} under {limit} non-zero"
            detail = f"has under {limit} of non-zero elements"
            raise SampleRejectedError(reason, detail, is_rejected, fractions[is_rejected])
        return values


Bounds = tuple[float | None, float | None]


def _fill_open_bounds(bounds: Bounds) -> tuple[float, float]:
    low, high = bounds
    return -math.inf if low is None else low, math.inf if high is None else high


def _validate_bounds(bounds: Bounds) -> Bounds:
    """An infinite bound becomes None, which the manifest's JSON can hold."""
    low, high = _fill_open_bounds(bounds)
    if not low <= high:
        raise ValueError("expected two numbers, the lower first")
    return (None if low == -math.inf else low), (None if high == math.inf else high)


@define_step
class InRange(FeatureStep):
    """Keeps samples whose values all lie within the bounds, inclusive. Either bound may be None."""

    bounds: Annotated[Bounds, Listed, AfterValidator(_validate_bounds)]
    takes_variadic: ClassVar[bool] = True
    keyword_items: ClassVar[dict[str, int]] = {"low": 0, "high": 1, "min": 0, "max": 1}
    can_filter: ClassVar[bool] = True

    @np.errstate(over="ignore")
    def transform_values(self, values: Array) -> Array:
        require_numbers(values)
        low, high = _fill_open_bounds(self.bounds)
        is_valid = (values >= low) & (values <= high)
        if not is_valid.all():
            problem = f"outside {low:g} to {high:g}"
            reason, detail = f"{self.feature} {problem}", f"has a value {problem}"
            raise SampleRejectedError.from_mask(~is_valid, values, reason, detail)
        return values


@define_step
class ExpectFinite(FeatureStep):
    """A sample with NaN or an infinity is invalid."""

    def transform_values(self, values: Array) -> Array:
        require_numbers(values, "biufc")
        if values.dtype.kind in "fc" and not (is_valid := np.isfinite(values)).all():
            reason = f"{self.feature} not finite"
            raise SampleRejectedError.from_mask(~is_valid, values, reason, "has NaN or an infinity")
        return values


@define_step
class Finite(ExpectFinite):
    """Keeps samples that have no NaN or infinity."""

    can_filter: ClassVar[bool] = True


_WrapDtype = BeforeValidator(lambda value: [value] if isinstance(value, type | np.dtype) else value)


@define_step
class ExpectDtype(FeatureStep):
    """A sample of any other dtype than these is invalid."""

    dtypes: Annotated[tuple[DtypeName, ...], Listed, _WrapDtype]
    takes_variadic: ClassVar[bool] = True

    def transform_values(self, values: Array) -> Array:
        if (actual := get_dtype_name(values.dtype)) not in self.dtypes:
            detail = f"is {actual}, not {' or '.join(self.dtypes)}"
            raise SampleRejectedError(RejectionReason.WRONG_DTYPE, detail)
        return values


def _replace_wildcard(sizes: tuple[int, ...] | None) -> tuple[int, ...] | None:
    """A size of -1 means any size, as it does in `Reshape`."""
    return None if sizes == (-1,) else sizes


_AxisSizes = Annotated[Annotated[tuple[int, ...], Listed] | None, AfterValidator(_replace_wildcard)]


@define_step
class ExpectShape(FeatureStep):
    """A sample of another shape is invalid. An axis is a size, a choice of sizes, or None for any."""

    shape: Annotated[tuple[_AxisSizes, ...], Listed]
    takes_variadic: ClassVar[bool] = True

    def transform_values(self, values: Array) -> Array:
        actual = values.shape[1:]
        pairs = zip(actual, self.shape, strict=False)
        if len(actual) != len(self.shape) or any(sizes and n not in sizes for n, sizes in pairs):
            axes = (" or ".join(map(str, sizes)) if sizes else "any" for sizes in self.shape)
            detail = f"has shape {format_shape(actual)}, not ({', '.join(axes)})"
            raise SampleRejectedError(RejectionReason.WRONG_SHAPE, detail)
        return values
