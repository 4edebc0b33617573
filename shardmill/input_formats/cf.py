"""The CF conventions of netCDF variables: packing, missing values, units and flags."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from shardmill.core.features import Array
from shardmill.input_formats.base import LazyArray, ValueType
from shardmill.input_formats.time_units import STEP_SYMBOLS

_PACKING_ATTRIBUTES = {"scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned"}
_VALIDITY_ATTRIBUTES = {"valid_range", "valid_min", "valid_max"}
_FLAG_ATTRIBUTES = {"flag_values", "flag_masks", "flag_meanings"}
_TYPE_ATTRIBUTES = {"units", "calendar", "kind", "value_type", *_FLAG_ATTRIBUTES}

ATTRIBUTES = frozenset(_PACKING_ATTRIBUTES | _VALIDITY_ATTRIBUTES | _TYPE_ATTRIBUTES)
"""The attributes that `decode_array` reads."""

BOUNDS_ATTRIBUTES = ("bounds", "climatology")
DIMENSIONS = "DIMENSION_LIST"
"""The attribute of a variable that has named dimensions. Outside HDF5, it holds their names."""

_PANDAS_TIME = re.compile(r"(datetime|timedelta)64(?:\[(s|ms|us|ns)\b.*)?")
_DEFAULT_FILL_VALUES = {
    **{f"int{bits}": -(2 ** (bits - 1)) + (2 if bits == 64 else 1) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": 2**bits - (2 if bits == 64 else 1) for bits in (8, 16, 32, 64)},
    **{f"float{bits}": 9.969209968386869e36 for bits in (32, 64)},
}


class Dialect(NamedTuple):
    """Which of netCDF's rules apply to an array that does not name them in its attributes."""

    has_default_fill: bool
    has_packing: bool
    """Outside netCDF, a lone `scale_factor` is as likely to be that of an image."""


def get_text(attributes: Mapping[str, Array], name: str) -> str:
    values = attributes[name].ravel().tolist() if name in attributes else []
    is_text = values and isinstance(values[0], bytes)
    return " ".join(values[0].decode(errors="replace").split()) if is_text else ""


def find_inherited_units(name: str, siblings: Iterable[Mapping[str, Array]]) -> dict[str, Array]:
    """Cell bounds, such as `time_bnds`, have the units of the coordinate that names them."""
    for attributes in siblings:
        if any(get_text(attributes, bounds) == name for bounds in BOUNDS_ATTRIBUTES):
            return {key: attributes[key] for key in ("units", "calendar") if key in attributes}
    return {}


def get_fill_value(attributes: Mapping[str, Array], dtype: np.dtype[Any]) -> Any:
    """The value that netCDF reads for an element that was never written."""
    if "_FillValue" in attributes and attributes["_FillValue"].size:
        return attributes["_FillValue"].flat[0]
    return _DEFAULT_FILL_VALUES.get(dtype.name, b"" if dtype.kind in "SO" else 0)


def is_default_fill_value(value: Any, dtype: np.dtype[Any]) -> bool:
    return bool(dtype.name in _DEFAULT_FILL_VALUES and value == _DEFAULT_FILL_VALUES[dtype.name])


def decode_array(
    array: LazyArray, attributes: Mapping[str, Array], dialect: Dialect, unpack: bool
) -> LazyArray:
    """The array as the netCDF4 package reads it, with NaN for what that masks.

    Integers that stay integers have one fill value instead, in their `value_type`.
    """
    if array.dtype.kind not in "iufc":
        return array
    is_packed = dialect.has_packing or (attributes.keys() - {"scale_factor"}) & _PACKING_ATTRIBUTES
    if is_packed and not unpack and {"scale_factor", "add_offset"} & attributes.keys():
        return array  # Its units are those of the unpacked values.
    array = replace(array, value_type=_read_value_type(attributes))
    if is_packed and unpack and array.dtype.kind != "c":
        return _unpack_array(array, attributes, dialect.has_default_fill)
    return array


def _read_value_type(attributes: Mapping[str, Array]) -> ValueType:
    pandas_dtype = get_text(attributes, "kind") or get_text(attributes, "value_type")
    if match := _PANDAS_TIME.fullmatch(pandas_dtype):
        epoch = " since 1970-01-01" if match[1] == "datetime" else ""
        return ValueType(STEP_SYMBOLS[match[2] or "ns"] + epoch, fill_value=-(2**63))
    units, codes = get_text(attributes, "units"), None
    flag_names = get_text(attributes, "flag_meanings").split()
    flags = attributes.get("flag_masks", attributes.get("flag_values", np.empty(0)))
    is_integral = flags.dtype.kind in "iuf" and (flags % 1 == 0).all()
    if is_integral and flags.size == len(set(flag_names)) == len(flag_names) > 0:
        codes = dict(zip(flag_names, map(int, flags.flat), strict=True))
    if codes and "flag_masks" in attributes:  # Bit fields are not translated, so they must agree.
        units, codes = "flags " + " ".join(f"{name}={mask}" for name, mask in codes.items()), None
    return ValueType(units or None, get_text(attributes, "calendar") or None, codes)


def _unpack_array(
    array: LazyArray, attributes: Mapping[str, Array], has_default_fill: bool
) -> LazyArray:
    signed = packed = array.dtype.newbyteorder("=")
    if packed.kind == "i" and get_text(attributes, "_Unsigned").lower() == "true":
        packed = np.dtype(f"u{packed.itemsize}")
    numbers = defaultdict[str, Array](lambda: np.empty(0, int))
    numbers.update((n, v.ravel()) for n, v in attributes.items() if v.dtype.kind in "iuf")
    if len(valid_range := numbers["valid_range"]) == 2:
        numbers["valid_min"], numbers["valid_max"] = valid_range[:1], valid_range[1:]
    scale, offset = list(numbers["scale_factor"][:1]), list(numbers["add_offset"][:1])

    def cast_to_packed(values: Array) -> list[Any]:
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(signed).view(packed)
        is_exact = signed.kind == "f" or (cast == values) | (cast.view(signed) == values)
        return list(cast[np.broadcast_to(is_exact, cast.shape)])

    markers = cast_to_packed(numbers["_FillValue"]) + cast_to_packed(numbers["missing_value"])
    mask_rules: list[tuple[np.ufunc, Any]] = [(np.equal, marker) for marker in markers]
    for name, sign in (("valid_min", -1), ("valid_max", 1)):
        limits, step = numbers[name][:1], 1.0
        if limits.dtype.kind == "f" and packed.kind != "f":
            # A float limit on integers is in unpacked values, of which packing keeps the nearest.
            step = float(next(iter(scale), 1)) or 1.0
            limits = (limits.astype(np.float64) - float(next(iter(offset), 0))) / step
            packed_limits = list(np.rint(limits) if scale else limits)
        else:
            packed_limits = cast_to_packed(limits)
        mask_rules += [(np.less if sign * step < 0 else np.greater, x) for x in packed_limits]

    # No float holds every 64-bit integer, so those stay integers.
    is_float = bool(scale or offset or packed.kind == "f" or (mask_rules and packed.itemsize < 8))
    is_default = not mask_rules
    default = cast_to_packed(np.array([_DEFAULT_FILL_VALUES.get(signed.name, np.nan)], signed))
    # By netCDF's rules, all values of a byte variable are data.
    if has_default_fill and "_FillValue" not in attributes and packed.itemsize > 1:
        mask_rules.append((np.equal, default[0]))
    mask_rules = [(compare, limit) for compare, limit in mask_rules if not np.isnan(limit)]
    dtype = np.result_type(packed, np.float32, *scale, *offset) if is_float else packed
    fill_value = np.nan
    if mask_rules and not is_float:
        fill_value = next((x for compare, x in mask_rules if compare is np.equal), default[0])
        filled = array.value_type._replace(fill_value=int(fill_value), is_default_fill=is_default)
        array = replace(array, value_type=filled)
        mask_rules = [rule for rule in mask_rules if rule != (np.equal, fill_value)]
    if not (mask_rules or scale or offset) and dtype == signed:
        return array

    def unpack_values(values: Array) -> Array:
        values = values.astype(signed, copy=False).view(packed)
        result = values.astype(dtype, copy=bool(scale or offset))
        for factor in scale:
            result *= factor
        for term in offset:
            result += term
        for compare, limit in mask_rules:
            if (is_missing := compare(values, limit)).any():
                result = np.where(is_missing, np.array(fill_value, dtype), result)
        return result

    return array.map_values(dtype, unpack_values)
