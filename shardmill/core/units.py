"""Parses and formats the values in flags and recipes: `80%`, `256 MB`, `1e6`, `GZIP`, `a,b`."""

import os
import re
from fractions import Fraction
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

_SIZE = re.compile(r"([0-9._e+]+)\s*(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def _parse_list(value: Any) -> Any:
    if isinstance(value, str):
        items = value.strip(", ")
        return [item.strip() for item in items.split(",")] if items else []
    return [value] if isinstance(value, int) else value


def parse_fraction(number: str | float) -> Fraction:
    """Parses a number or a percentage exactly: `0.1` is 1/10."""
    text = str(number).strip()
    try:
        value = float(text.removesuffix("%"))
        return Fraction(repr(value)) / (100 if text.endswith("%") else 1)
    except ValueError:
        raise ValueError("expected a number") from None


def _parse_float(value: Any) -> Any:
    return float(parse_fraction(value)) if isinstance(value, str) else value


def _validate_fraction(value: float) -> float:
    if not 0 <= value <= 1:
        example = value if 1 < value <= 100 else 80
        raise ValueError(f"expected a share from 0 to 1, or a percentage such as {example:g}%")
    return value


def _parse_scientific(value: Any) -> Any:
    return _parse_float(value) if isinstance(value, str) and "e" in value.lower() else value


def _parse_size(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    match = _SIZE.fullmatch(value.strip())
    if not match:
        raise ValueError("expected a size such as 256MB or 1GiB")
    power = "bkmgt".index((match[2] or "b").lower())
    return int(parse_fraction(match[1]) * (1024 if match[3] else 1000) ** power)


AnyCase = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)
AnyPath = BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
Listed = BeforeValidator(_parse_list)
UnitFraction = Annotated[float, BeforeValidator(_parse_float), AfterValidator(_validate_fraction)]
Count = Annotated[int, BeforeValidator(_parse_scientific), Field(gt=0, lt=2**62)]
Size = Annotated[int, BeforeValidator(_parse_size), Field(gt=0)]


def format_size(size: float) -> str:
    """Formats `size` bytes in decimal units."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def format_count(count: int, noun: str) -> str:
    """Returns, for example, `1 file` or `1,200 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
