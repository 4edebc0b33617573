"""Converts the numbers of each file to the unit, code table and fill value of their feature."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import time_units
from shardmill.input_formats.base import LazyArray, ValueType
from shardmill.input_formats.time_units import is_time_point, parse_time_unit
from shardmill.sources.layout import Origin

_NOT_A_TIME = np.iinfo(np.int64).min
_EMPTY_VALUE_TYPE = ValueType()


def get_value_type(stored: LazyArray) -> ValueType:
    """The value type that the dtype of `stored` implies, or else that its attributes declare."""
    dtype = stored.dtype
    if dtype.kind in "mM":
        return _get_numpy_time_type(dtype)
    if dtype.metadata and "enum" in dtype.metadata:
        codes = {str(name): int(code) for name, code in dtype.metadata["enum"].items()}
        return stored.value_type._replace(codes=codes)
    return stored.value_type if dtype.kind in "iufc" else _EMPTY_VALUE_TYPE


def _get_numpy_time_type(dtype: np.dtype[Any]) -> ValueType:
    symbol, multiple = np.datetime_data(dtype)
    step = (time_units.STEP_SYMBOLS | {"Y": "years", "M": "months"}).get(symbol)
    units = step and (step if multiple == 1 else f"{multiple} {step}")
    if units and dtype.kind == "M":
        return ValueType(f"{units} since 1970-01-01", "proleptic_gregorian", None, _NOT_A_TIME)
    return ValueType(units, None, None, _NOT_A_TIME)


def convert_values(stored: LazyArray, origin: Origin, name: str) -> LazyArray:
    """`stored` in the unit, codes and fill value of `origin`. It is `stored` itself if they agree.

    Raises `Invalid` if the array cannot be converted, and on reading if a single value cannot.
    """
    value_type = get_value_type(stored)
    has_target = origin.units or origin.codes or origin.fill_value == "nan"
    if (value_type == _EMPTY_VALUE_TYPE and not has_target) or stored.dtype.kind not in "iufcmM":
        return stored
    converter = _Converter(name, value_type, origin)
    return converter.convert_fill_value(converter.convert_codes(converter.convert_units(stored)))


@dataclass
class _Converter:
    """Converts arrays of the feature `name` from `value_type` to that of `origin`."""

    name: str
    value_type: ValueType
    origin: Origin

    def convert_units(self, stored: LazyArray) -> LazyArray:
        origin, units, calendar = self.origin, self.value_type.units, self.value_type.calendar
        has_epoch = is_time_point(units) or is_time_point(origin.units)
        calendars = set(map(time_units.normalize_calendar, (calendar, origin.calendar)))
        is_same = units == origin.units and (len(calendars) == 1 or not has_epoch)
        if is_same and not origin.widen_times:
            return stored
        if units is None and origin.widen_times and not origin.strict_units:
            units, calendar = origin.units, origin.calendar
        if stored.dtype.kind == "M" and np.datetime_data(stored.dtype)[0] in ("Y", "M"):
            stored = stored.map_values(np.dtype("M8[D]"), lambda values: values.astype("M8[D]"))
            units = _get_numpy_time_type(stored.dtype).units
        source = parse_time_unit(units, calendar)
        target = parse_time_unit(origin.units, origin.calendar)
        if source and target and source.time_line == target.time_line and stored.dtype.kind != "c":
            return self._rescale_times(stored, *source.get_conversion(target))
        # `units` in a recipe is assumed for unitless arrays, and declares other spellings equivalent.
        if origin.units and not origin.strict_units and (units is None or not has_epoch):
            return stored
        if units is None and not (has_epoch or origin.widen_times):
            return stored
        remedy = " If these mean the same, set `units` on the feature in a recipe."
        if has_epoch:
            is_unitless = None in (units, origin.units)
            remedy = " Set `units` on the feature in a recipe." if is_unitless else ""
        expected = f"the feature has {_format_units(origin.units, origin.calendar)}"
        detail = f"'{self.name}' has {_format_units(units, calendar)}, but {expected}.{remedy}"
        raise Invalid(RejectionReason.WRONG_UNITS, detail)

    def _rescale_times(self, stored: LazyArray, factor: Fraction, offset: Fraction) -> LazyArray:
        """`value * factor + offset`. With `widen_times`, the result has 64 bits."""
        origin, fill_value = self.origin, self.value_type.fill_value
        source_dtype = _get_numeric_dtype(stored)
        is_float = source_dtype.kind == "f"
        dtype = np.dtype(("f8" if is_float else "i8") if origin.widen_times else source_dtype)
        if factor == 1 and not offset and dtype == source_dtype:
            return stored
        detail = (
            f"'{self.name}' has a time in '{self.value_type.units}' that {dtype.name} cannot hold in "
            f"'{origin.units}'. Set other `units` on the feature in a recipe, and convert again."
        )
        denominator = math.lcm(factor.denominator, offset.denominator)
        multiplier, addend = int(factor * denominator), int(offset * denominator)

        def rescale_floats(values: Array) -> Array:
            exact = (values.astype(np.float64) * float(multiplier) + float(addend)) / denominator
            result: Array = exact.astype(dtype)
            if not np.array_equal(result, exact, equal_nan=True):
                raise Invalid(RejectionReason.WRONG_UNITS, detail)
            return result

        def rescale_integers(values: Array) -> Array:
            values = values.astype(source_dtype)
            is_present = np.ones(values.shape, bool) if fill_value is None else values != fill_value
            present = values[is_present]
            magnitude = max(-int(present.min(initial=0)), int(present.max(initial=0)), 1)
            fits_int64 = max(magnitude * multiplier + abs(addend), denominator) < 2**63
            scaled = present.astype(np.int64 if fits_int64 else object) * multiplier + addend
            converted, limits = scaled // denominator, np.iinfo(dtype.name)
            is_out_of_range = (converted < limits.min) | (converted > limits.max)
            if ((scaled % denominator != 0) | is_out_of_range).any():
                raise Invalid(RejectionReason.WRONG_UNITS, detail)
            result = values.astype(dtype)
            result[is_present] = converted
            return result

        return stored.map_values(dtype, rescale_floats if is_float else rescale_integers)

    def convert_codes(self, stored: LazyArray) -> LazyArray:
        codes, expected = self.value_type.codes, self.origin.codes
        if not codes or (expected and codes.items() <= expected.items()):
            return stored
        if not expected:
            detail = f"'{self.name}' has a code table, and other files have none."
            raise Invalid(RejectionReason.UNKNOWN_CLASS, f"{detail} Set `codes` on the feature.")
        dtype = np.dtype(stored.dtype.newbyteorder("=").str)
        names = {code: label for label, code in codes.items()}

        def translate_code(code: Any) -> Any:
            is_missing = code == self.value_type.fill_value
            if code not in names and (is_missing or code not in expected.values()):
                return code
            translated = expected.get(names.get(code, ""))
            if translated is None or np.array(translated).astype(dtype) != translated:
                detail = f"'{self.name}' holds {code} ('{names.get(code, '')}'), which has no "
                detail += "code in the feature. Add it to the feature's `codes`."
                raise Invalid(RejectionReason.UNKNOWN_CLASS, detail)
            return translated

        def translate_codes(values: Array) -> Array:
            distinct, indices = np.unique(values, return_inverse=True)
            translated = np.array([translate_code(code) for code in distinct.tolist()], dtype)
            return translated[indices].reshape(values.shape)

        return stored.map_values(dtype, translate_codes)

    def convert_fill_value(self, stored: LazyArray) -> LazyArray:
        fill_value, expected = self.value_type.fill_value, self.origin.fill_value
        if stored.dtype.kind in "fc" or (expected != "nan" and fill_value in (None, expected)):
            return stored
        source_dtype = _get_numeric_dtype(stored)
        dtype = np.dtype(np.float64) if expected == "nan" else source_dtype

        def replace_fill_value(values: Array) -> Array:
            values = values.astype(source_dtype, copy=False)
            if expected not in (None, "nan") and (values == expected).any():
                detail = f"'{self.name}' holds {expected} as data, and that is the feature's fill "
                detail += "value. Set another `fill_value` on the feature in a recipe, or `nan`."
                raise Invalid(RejectionReason.MISSING_VALUES, detail)
            if fill_value is None or not (is_missing := values == fill_value).any():
                return values.astype(dtype, copy=False)
            if expected == "nan":
                return np.where(is_missing, np.nan, values)
            if expected is None or np.array(expected).astype(dtype) != expected:
                raise Invalid(
                    RejectionReason.MISSING_VALUES,
                    f"'{self.name}' holds the fill value {fill_value}, and {dtype.name} has no NaN. Add a "
                    "cast step to a float dtype, or set `fill_value` on the feature in a recipe.",
                )
            return np.where(is_missing, np.array(expected, dtype), values)

        return stored.map_values(dtype, replace_fill_value)


def _get_numeric_dtype(stored: LazyArray) -> np.dtype[Any]:
    return np.dtype(np.int64) if stored.dtype.kind in "mM" else stored.dtype.newbyteorder("=")


def _format_units(units: str | None, calendar: str | None) -> str:
    text = f"the units '{units}'" if units else "no units"
    return f"{text} (calendar {calendar})" if calendar else text
