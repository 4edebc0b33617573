"""Reads hand-written YAML files, and records the line number of each value."""

import re
from collections.abc import Callable
from typing import Any, NoReturn

import yaml

from shardmill import storage
from shardmill.core.errors import UsageError

Location = tuple[str | int, ...]

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000
MAX_DEPTH = 32

_MERGE_KEY = "<<"


class Document:
    """Scalars stay text, for the model to interpret: YAML itself reads `1:3` as 63, `no` as false."""

    def __init__(self, path: str) -> None:
        """Reads a mapping. A top-level key with no value counts as left out."""
        self.path, self.lines = path, dict[Location, int]()
        if not isinstance(root := read_yaml(path, yaml.compose), yaml.MappingNode):
            raise UsageError(f"{path}: expected lines of the form 'key: value'.")
        self.content = {k: v for k, v in self._read_node(root, ()).items() if v is not None}

    def format_location(self, location: Location) -> str:
        """Returns the file, line and key of `location`, or of its nearest ancestor."""
        prefix: Location = ()
        for part in location:  # pydantic adds parts of its own, such as the members of a union.
            prefix = (*prefix, part) if (*prefix, part) in self.lines else prefix
        keys = ".".join(part for part in prefix if isinstance(part, str))
        return f"{self.path}, line {self.lines[prefix]}: {keys}" if prefix else self.path

    def _raise_error(self, location: Location, problem: str) -> NoReturn:
        raise UsageError(f"{self.format_location(location)}: {problem}.")

    def _read_node(self, node: yaml.Node, location: Location) -> Any:
        self.lines.setdefault(location, node.start_mark.line + 1)
        if len(self.lines) > MAX_VALUES or len(location) > MAX_DEPTH:
            raise _create_size_error(self.path)
        tag = node.tag.removeprefix("tag:yaml.org,2002:")
        if tag.startswith(("!", "python")):
            self._raise_error(location, f"tags such as {node.tag} are not supported")
        if isinstance(node, yaml.SequenceNode):
            return [self._read_node(item, (*location, i)) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._read_mapping(node, location)
        if tag == "float" and node.value.lower().endswith(".inf"):
            return node.value.replace(".", "")
        return None if tag == "null" else node.value

    def _read_mapping(self, node: yaml.MappingNode, location: Location) -> dict[str, Any]:
        content: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                self._raise_error(location, "put text that starts with { or [ in quotes")
            self.lines[*location, key.value] = key.start_mark.line + 1
            if key.value in content:
                self._raise_error((*location, key.value), "this key is given twice")
            content[key.value] = self._read_node(value, (*location, key.value))
        merged = content.pop(_MERGE_KEY, [])
        for base in merged if isinstance(merged, list) else [merged]:
            if not isinstance(base, dict):
                self._raise_error((*location, _MERGE_KEY), "expected a mapping to merge")
            content = base | content
        return content


def _create_size_error(path: str) -> UsageError:
    return UsageError(f"{path} has over {MAX_VALUES:,} values or {MAX_DEPTH} levels, the limit.")


def read_text_file(path: str) -> bytes:
    info = storage.stat_file(storage.make_absolute(path))
    if not info.exists:
        raise UsageError(f"{path}: there is no such file.")
    if info.size > MAX_BYTES:
        raise UsageError(f"{path} has {info.size:,} bytes, and the limit is {MAX_BYTES:,}.")
    return storage.read_bytes(info.path)


def read_yaml(path: str, parse: Callable[..., Any] = yaml.load) -> Any:
    """Returns the values of YAML's safe loader, or the nodes if `parse` is `yaml.compose`."""
    try:
        return parse(read_text_file(path), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise UsageError(f"{path}{_format_syntax_error(error)}") from None
    except RecursionError:
        raise _create_size_error(path) from None
    except (yaml.YAMLError, ValueError) as error:
        raise UsageError(f"{path} is not YAML in UTF-8: {str(error).splitlines()[0]}.") from None


def _format_syntax_error(error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark
    text = str(mark.buffer if mark else "")
    hint = "In YAML, indent with spaces, and put text that starts with * or { in quotes."
    if match := re.search(r"(?m)(^ *|[:-])\xa0", text):
        line = text.count("\n", 0, match.start()) + 1
        hint = f"Line {line} has a non-breaking space: type a plain one in its place."
    return f"{f', line {mark.line + 1}' if mark else ''}: {error.problem}. {hint}"
