"""Glob syntax and file order, the same for every store."""

import functools
import glob
import re
from collections.abc import Callable

_WILDCARD = re.compile(r"[*?\[{]")
_BRACES = re.compile(r"\{([^{}]*,[^{}]*)\}")
_DIGITS = re.compile(r"[0-9]+")


def has_magic(text: str) -> bool:
    return _WILDCARD.search(text) is not None


def escape_glob(path: str) -> str:
    """A pattern that matches exactly `path`."""
    return _WILDCARD.sub(r"[\g<0>]", path)


def expand_braces(pattern: str) -> list[str]:
    """Turns `a.{h5,nc}` into `a.h5` and `a.nc`."""
    match = next((m for m in _BRACES.finditer(pattern) if pattern[: m.start()][-1:] != "["), None)
    if not match:
        return [pattern]
    head, tail = pattern[: match.start()], pattern[match.end() :]
    return [item for option in match[1].split(",") for item in expand_braces(head + option + tail)]


def get_fixed_prefix(pattern: str) -> str:
    """The literal text before the first wildcard."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


@functools.lru_cache(maxsize=256)
def compile_name_pattern(pattern: str, include_hidden: bool = False) -> Callable[[str], object]:
    """Matches one path segment. By default, only a literal leading dot matches a hidden name."""
    prefix = "" if include_hidden or pattern.startswith(".") else r"(?!\.)"
    # Unlike `*`, a non-recursive `**` also matches the empty segment that an object key may have.
    segment = "**" if pattern == "*" else pattern
    return re.compile(prefix + glob.translate(segment, include_hidden=True, seps="/")).match


def compile_path_pattern(pattern: str) -> Callable[[str], bool]:
    """Matches a relative path by segment, so that `[!a]` cannot match a slash. Takes no braces."""
    segments = pattern.split("/")
    if segments[-1] == "**":
        segments.append("*")
    matchers = [compile_name_pattern(segment) for segment in segments]

    def match_names(names: list[str], depth: int) -> bool:
        if not names or depth == len(segments):
            return not names and depth == len(segments)
        is_recursive = segments[depth] == "**"
        if is_recursive and match_names(names, depth + 1):
            return True
        next_depth = depth if is_recursive else depth + 1
        return bool(matchers[depth](names[0])) and match_names(names[1:], next_depth)

    return lambda path: match_names(path.split("/"), 0)


def get_natural_sort_key(name: str) -> str:
    """Sorts `2` before `10`: prefixes each number with its length. A str uses less memory than a list."""

    def prefix_length(number: re.Match[str]) -> str:
        digits = number[0].lstrip("0")
        return f"\0{chr(len(digits) + 1)}{digits}"

    return f"{_DIGITS.sub(prefix_length, name)}\0\0{name}"
