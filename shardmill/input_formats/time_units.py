"""CF time units, such as "hours since 2000-01-01" or "seconds", and exact conversion between them."""

import functools
import re
import warnings
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

_PREFIXES = ("", "milli", "micro", "nano", "pico", "femto", "atto")
_LONG_STEP_SECONDS = {"weeks": 7 * 86400, "days": 86400, "hours": 3600, "minutes": 60}
_STEP_SECONDS = {name: Fraction(seconds) for name, seconds in _LONG_STEP_SECONDS.items()}
_STEP_SECONDS |= {f"{prefix}seconds": Fraction(1, 1000**i) for i, prefix in enumerate(_PREFIXES)}
_NUMPY_SYMBOLS = "W D h m s ms us ns ps fs as"
STEP_SYMBOLS = dict(zip(_NUMPY_SYMBOLS.split(), _STEP_SECONDS, strict=True))
"""The names of the steps by numpy's symbols."""

# In CF units, "m" is a metre.
_ABBREVIATIONS = {symbol: STEP_SYMBOLS[symbol] for symbol in ("h", "s", "ms", "us", "ns")}
_ABBREVIATIONS |= {"d": "days", "hr": "hours", "min": "minutes", "sec": "seconds"}
_UNITS = re.compile(r"(?:([1-9]\d*) +)?([a-z]+)(?: +since +(.+))?", re.IGNORECASE)
_SECOND_FRACTION = re.compile(r"(?<=\d)\.\d+")
_CALENDAR_ALIASES = {"gregorian": "standard", "365_day": "noleap", "366_day": "all_leap"}
_REAL_CALENDARS = ("standard", "proleptic_gregorian", "julian")


class TimeUnit(NamedTuple):
    step_seconds: Fraction
    epoch_seconds: Fraction
    """Seconds from the calendar's first Julian day to the epoch; 0 for a duration."""
    epoch_text: str | None
    """None for a duration."""
    time_line: str | None
    """Units convert to each other if this is equal. All real-world calendars share one."""

    def get_conversion(self, target: "TimeUnit") -> tuple[Fraction, Fraction]:
        """The factor and the offset that turn a value in this unit into one in `target`."""
        offset_seconds = self.epoch_seconds - target.epoch_seconds
        return self.step_seconds / target.step_seconds, offset_seconds / target.step_seconds


def is_time_point(units: str | None) -> bool:
    return " since " in (units or "").lower()


def normalize_calendar(calendar: str | None) -> str:
    name = (calendar or "standard").lower()
    return _CALENDAR_ALIASES.get(name, name)


@functools.lru_cache(maxsize=1024)
def parse_time_unit(units: str | None, calendar: str | None) -> TimeUnit | None:
    """None if `units` is not a fixed-length time unit, such as months or years."""
    if not (match := _UNITS.fullmatch(units or "")):
        return None
    multiple, step, epoch_text = match.groups()
    name = _ABBREVIATIONS.get(step) or step.lower().removesuffix("s") + "s"
    name = _ABBREVIATIONS.get(name[:-1], name) if len(step) > 2 else name
    if name not in _STEP_SECONDS:
        return None
    step_seconds = int(multiple or 1) * _STEP_SECONDS[name]
    if epoch_text is None:
        return TimeUnit(step_seconds, Fraction(0), None, None)
    calendar = normalize_calendar(calendar)
    if (epoch_seconds := _parse_epoch(epoch_text, calendar)) is None:
        return None
    time_line = "standard" if calendar in _REAL_CALENDARS else calendar
    return TimeUnit(step_seconds, epoch_seconds, epoch_text, time_line)


def _parse_epoch(text: str, calendar: str) -> Fraction | None:
    import cftime  # Imported lazily, as most inputs hold no times.

    fraction = _SECOND_FRACTION.search(text)  # cftime stops at microseconds.
    try:
        with warnings.catch_warnings(action="ignore"):
            date = cftime.num2date(0, f"seconds since {_SECOND_FRACTION.sub('', text)}", calendar)
            day = date.toordinal()
    except (ValueError, TypeError, OverflowError):
        return None
    seconds = ((day * 24 + date.hour) * 60 + date.minute) * 60 + date.second
    return Fraction(int(seconds)) + Fraction(fraction[0] if fraction else 0)


def find_common_units(time_units: Sequence[TimeUnit], max_step_seconds: Fraction | None) -> str:
    """The coarsest unit, from the first one's epoch, that holds whole steps of all `time_units`."""
    first = time_units[0]
    durations = [unit.step_seconds for unit in time_units] + [max_step_seconds or Fraction(0)]
    durations += [unit.epoch_seconds - first.epoch_seconds for unit in time_units]
    exact_steps = (n for n, step in _STEP_SECONDS.items() if not any(d % step for d in durations))
    name = next(exact_steps, "attoseconds")
    return name if first.epoch_text is None else f"{name} since {first.epoch_text}"
