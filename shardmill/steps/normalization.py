"""The normalisation settings of a feature, and the step that applies its statistics."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic

from shardmill.core.batch import Batch
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import STRING, Array, Field
from shardmill.core.masks import MISSING, PADDING, MaskedBatch, map_columns
from shardmill.core.statistics import MomentsAccumulator, Statistics
from shardmill.core.units import AnyCase, Listed
from shardmill.steps.base import FeatureStep, Outcome, SampleRejectedError
from shardmill.steps.masking import run_elementwise_step

_BLOCK_ELEMENTS = 1 << 16
_DEFAULT_QUANTILES = (0.01, 0.99)


class Normalization(pydantic.BaseModel, frozen=True, extra="forbid"):
    """The settings of one feature. The method "none" only records the statistics."""

    method: Annotated[Literal["zscore", "center", "minmax", "quantile", "none"], AnyCase] = "zscore"
    axis: Annotated[tuple[int, ...], Listed] = ()
    """The sample axes along which each index has separate statistics."""
    per_element: bool = False
    """Equivalent to listing every axis in `axis`."""
    dtype: Annotated[Literal["float32", "float64"] | None, AnyCase] = None
    """The output dtype. The default is float64 for float64 input, else float32."""
    quantiles: Annotated[tuple[Annotated[float, pydantic.Field(ge=0, le=1)], ...], Listed] = ()
    """The probabilities to record. The method "quantile" maps the outermost two to -1 and 1."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        return {"method": value} if isinstance(value, str) else {} if value is None else value

    @pydantic.model_validator(mode="after")
    def _validate_quantiles(self) -> Self:
        if self.method == "quantile" and len(self.probabilities) < 2:
            raise ValueError("method quantile needs two different quantiles, such as [0.01, 0.99]")
        return self

    @property
    def probabilities(self) -> tuple[float, ...]:
        default = _DEFAULT_QUANTILES if self.method == "quantile" else ()
        return tuple(sorted(set(self.quantiles))) or default

    @property
    def needs_dispersion(self) -> bool:
        return self.method != "center" or bool(self.quantiles)

    def get_kept_axes(self, rank: int) -> tuple[int, ...]:
        if self.per_element:
            return tuple(range(rank))
        return tuple(sorted({axis % rank for axis in self.axis if -rank <= axis < rank}))

    def validate_field(self, name: str, field: Field) -> None:
        """Raises `UsageError` unless `field` is real-valued and has every axis in `axis`."""
        if field.dtype == STRING or field.numpy_dtype.kind == "c":
            hint = " For the pixels of an image, add --decode." if field.dtype == STRING else ""
            problem = f"it is {field.dtype}, not real numbers.{hint}"
            raise UsageError(f"Cannot normalise '{name}': {problem}")
        rank = len(field.shape)
        for axis in self.axis:
            if not -rank <= axis < rank:
                problem = f"a sample is {field}. Axes count from 0 within one sample."
                raise UsageError(f"Cannot normalise '{name}' along axis {axis}: {problem}")

    def create_accumulator(self, rank: int) -> MomentsAccumulator:
        return MomentsAccumulator(
            self.get_kept_axes(rank), self.needs_dispersion, self.probabilities
        )

    def get_output_field(self, field: Field) -> Field:
        if self.method == "none":
            return field
        default_dtype = "float64" if field.dtype == "float64" else "float32"
        return Field(self.dtype or default_dtype, field.shape)

    def build_scaling_step(self, name: str, field: Field, statistics: Statistics) -> "Scaling":
        """A constant feature is centred and not scaled."""
        shift, scale = statistics.mean, None
        if self.method == "quantile":
            outermost = self.probabilities[0], self.probabilities[-1]
            if missing := set(outermost) - statistics.quantiles.keys():
                raise UsageError(
                    f"The statistics of '{name}' lack the quantile {min(missing)}. "
                    "Take them from a dataset whose recipe lists it in `quantiles`."
                )
            low, high = (statistics.quantiles[probability] for probability in outermost)
            shift, scale = (low + high) / 2, (high - low) / 2
        elif self.method != "center":
            if statistics.std is None or statistics.min is None or statistics.max is None:
                problem = f"hold only a mean: too little for {self.method}"
                raise UsageError(f"The statistics of '{name}' {problem}.")
            scale = statistics.std
            if self.method == "minmax":
                shift, scale = statistics.min, statistics.max - statistics.min
        if not (np.isfinite(shift).all() and (scale is None or np.isfinite(scale).all())):
            raise ShardmillError(
                f"Cannot normalise '{name}': its statistics are not finite in float64. "
                "Filter out the extreme values with an in_range step."
            )
        rank = len(field.shape)
        kept_axes = self.get_kept_axes(rank)
        if statistics.mean.shape != tuple(field.shape[axis] for axis in kept_axes):
            raise UsageError(
                f"The statistics of '{name}' have shape {statistics.mean.shape}, which does not fit "
                f"{field} along the axes {kept_axes}."
            )
        reduced_axes = tuple(axis for axis in range(rank) if axis not in kept_axes)
        if scale is not None:
            scale = np.expand_dims(np.where(scale == 0, 1.0, scale), reduced_axes)
        shift = np.expand_dims(shift, reduced_axes)
        return Scaling(name, shift, scale, self.get_output_field(field).dtype)


@dataclass(frozen=True, eq=False)
class Scaling(FeatureStep):
    """`(value - shift) / scale` in float64, rounded once. Both arrays broadcast to a sample."""

    shift: Array
    scale: Array | None
    dtype: str

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        if not isinstance(batch, MaskedBatch):
            return super().__call__(batch)
        if self.feature in batch.masks:
            mask = batch.masks[self.feature]
            column = map_columns(self._fill_masked, batch.arrays[self.feature], mask)
            batch = replace(batch, arrays={**batch.arrays, self.feature: column})
        return run_elementwise_step(self, batch)

    def _fill_masked(self, values: Array, mask: Array) -> Array:
        """Substitutes the values that normalise to zero for padding, and to NaN if missing."""
        filled = values.astype(np.float64)
        np.copyto(filled, self.shift, where=mask == PADDING)
        np.copyto(filled, np.nan, where=mask == MISSING)
        return filled

    def transform_values(self, values: Array) -> Array:
        # The CPU's overflow flag saves a pass over the result.
        with contextlib.suppress(FloatingPointError), np.errstate(all="ignore", over="raise"):
            return self._scale_values(values)
        with np.errstate(all="ignore"):
            is_overflow = np.isinf(self._scale_values(values)) & np.isfinite(values)
        detail = f"has a value that {self.dtype} cannot hold once normalised"
        raise SampleRejectedError.from_mask(is_overflow, values, "does not fit", detail)

    def _scale_values(self, values: Array) -> Array:
        result = np.empty(values.shape, self.dtype)
        shift, scale = self.shift, self.scale
        if scale is None:
            return np.subtract(values, shift, out=result, dtype=np.float64, casting="same_kind")
        if len(values) > 1:  # numpy is slow to broadcast along a short last axis.
            shift, scale = (np.broadcast_to(a, values.shape[1:]).copy() for a in (shift, scale))
        step = max(_BLOCK_ELEMENTS * len(values) // max(values.size, 1), 1)
        for start in range(0, len(values), step):
            centred = np.subtract(values[start : start + step], shift, dtype=np.float64)
            np.divide(centred, scale, out=result[start : start + step], casting="same_kind")
        return result


def build_scaling_steps(
    normalize: Mapping[str, Normalization],
    fields: Mapping[str, Field],
    statistics: Mapping[str, Statistics],
) -> list[Scaling]:
    return [
        normalization.build_scaling_step(name, fields[name], statistics[name])
        for name, normalization in normalize.items()
        if normalization.method != "none"
    ]
