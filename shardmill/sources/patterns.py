"""Path patterns such as `{house}/output_{camera:d}.hdf5`, which name the parts of a path."""

import functools
import posixpath
import re
from collections.abc import Collection
from string import Formatter
from typing import NamedTuple

from shardmill import storage

FILE_PARTS = ("folder", "stem", "suffix")
"""The parts that every path has, with or without a pattern."""

TILE_EXTENT = "tile_extent"
"""The part that gives the shape of a tile without its padding, on the tiled axes."""

INDEX = "index"
"""The part that gives the index of a row, or the offsets of a tile. A pattern's own comes first."""

LOCATION_PARTS = ("place", "name", "parent", TILE_EXTENT, INDEX)
"""The path of a sample's group or dataset in its file, its last name, and the one before that."""

SPLIT_WORD = r"(trainval|train|test|valid|val|dev|eval|holdout)(?:ing|ation|uation)?"
SPLIT_IN_NAME = re.compile(rf"(?<![a-z]){SPLIT_WORD}(?![a-z])", re.I)
"""A part of a name, such as `seg_train`. It also matches the class `bullet_train`."""


def find_split_name(name: str) -> str | None:
    """The conventional split name in `name`, as it is spelled, if there is exactly one."""
    words = {match[0] for match in SPLIT_IN_NAME.finditer(name)}
    return words.pop() if len(words) == 1 else None


def fill_split(path: str, location: str) -> str:
    """Replaces `{split}` in a feature's `path` with the split in the name of the sample's array."""
    return path.replace("{split}", find_split_name(posixpath.basename(location)) or "{split}")


class Match(NamedTuple):
    base_directory: str
    """The directory that the pattern starts in."""
    parts: dict[str, str]

    def format_parts(self, template: str) -> str:
        """A part keeps its spelling unless the template gives a format."""
        text = ""
        for literal, name, spec, _ in Formatter().parse(template):
            text += literal
            if name:
                text += format(int(self.parts[name]), spec) if spec else self.parts[name]
        return text

    def fill_template(self, template: str) -> str:
        """The path of a companion."""
        path = posixpath.join(self.base_directory, self.format_parts(template))
        scheme, separator, path = path.rpartition("://")
        return scheme + separator + posixpath.normpath(path)


@functools.lru_cache(maxsize=256)
def parse_parts(pattern: str) -> dict[str, bool]:
    """The names in a pattern, and whether each is a number. A bad one raises `ValueError`."""
    parts: dict[str, bool] = {}
    for _, name, spec, conversion in Formatter().parse(pattern):
        if name is None:
            continue
        if not name.isidentifier() or conversion or not re.fullmatch(r"([0-9]{0,2}d)?", spec or ""):
            raise ValueError(f"in '{pattern}', write a part as {{name}}, or {{name:d}} for digits")
        parts[name] = parts.get(name, False) or bool(spec)
    return parts


@functools.lru_cache(maxsize=256)
def _compile_pattern(pattern: str) -> re.Pattern[str]:
    head, suffix = re.findall(r"(?s)(.*?)(\.\w+)?\Z", pattern.lstrip("/"))[0]
    expression, seen_names = "", set()
    for literal, name, _, _ in Formatter().parse(head):
        expression += "[^/]*".join(map(re.escape, literal.split("*")))
        if name in seen_names:
            expression += f"(?P={name})"
        elif name:
            expression += f"(?P<{name}>{'[0-9]{1,18}' if parse_parts(pattern)[name] else '[^/]+'})"
            seen_names.add(name)
    return re.compile(rf"(?<![^/]){expression}(?i:{re.escape(suffix)})\Z")


def match_pattern(pattern: str | None, path: str) -> Match | None:
    """Matches `pattern` against the end of `path`. None matches any path, from its directory."""
    base_directory, name = posixpath.split(path)
    stem, suffix = posixpath.splitext(name)
    parts = {"folder": posixpath.basename(base_directory), "stem": stem, "suffix": suffix[1:]}
    if pattern is None:
        return Match(base_directory, parts)
    match = _compile_pattern(pattern).search(path)
    return match and Match(path[: match.start()], parts | match.groupdict())


def get_location_parts(location: str) -> dict[str, str]:
    parent, name = posixpath.split(location)
    return {"place": location, "name": name, "parent": posixpath.basename(parent)}


def sort_classes(values: Collection[str]) -> tuple[str, ...]:
    """Keras and torchvision sort classes as text, but the classes 0 to 10 keep their index."""
    sort_key = storage.get_natural_sort_key if all(map(str.isdecimal, values)) else None
    return tuple(sorted(values, key=sort_key))
