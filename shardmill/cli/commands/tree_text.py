"""Formats the array tree of an input for a terminal."""

import math
from collections.abc import Callable, Iterator
from typing import Any

from shardmill.console.terminal import escape_for_terminal
from shardmill.core.features import format_shape
from shardmill.input_formats import conventions
from shardmill.input_formats.registry import load_formats
from shardmill.sources.tree import Node

_MAX_SIMILAR_CHILDREN = 3
_MAX_LINES = 200


def format_tree(description: Node, show_all: bool = False) -> str:
    """Takes the result of `describe_file`."""
    root, spec = description["root"], load_formats().get(description["format"])
    title = (
        f"{description['path']}: {spec.title if spec else 'archive'}, {description['size']:,} bytes"
    )
    lines = [title, *_iterate_lines(root, "")]
    if len(lines) > _MAX_LINES and not show_all and (arrays := _prune_to_arrays(root)):
        hint = "Attributes, links and single values are not shown. --all shows them."
        lines = [title, *_iterate_lines(arrays, ""), hint]
    if spec and "children" not in root:
        lines.insert(1, f"{spec.default_feature_name}{_format_properties(root)}")
    return "\n".join(map(escape_control_characters, lines))


def escape_control_characters(text: str) -> str:
    """Spells out control characters, so that a name cannot start a line or drive a terminal."""
    return escape_for_terminal(text).replace("\n", "\\n")


def _prune_to_arrays(node: Node) -> Node | None:
    """Removes attributes, links and scalars, but not problems. None if nothing remains."""
    children = list(filter(None, map(_prune_to_arrays, node.get("children", ()))))
    if children or "problem" in node or math.prod(node.get("shape", ())) != 1:
        pruned = {key: value for key, value in node.items() if key != "attributes"}
        return pruned | {"children": children} if children else pruned
    return None


def _format_value(value: object) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_value, value))}]"
    # JSON holds these numbers as strings.
    return str(value) if value in ("nan", "inf", "-inf") else repr(value)


def _iterate_lines(node: Node, indent: str) -> Iterator[str]:
    for name, value in node.get("attributes", {}).items():
        if name in conventions.DECODED_ATTRIBUTES or not conventions.is_internal_attribute(name):
            yield f"{indent}@{name} = {'(not shown)' if value is None else _format_value(value)}"
    for field in node.get("fields", ()):
        yield f"{indent}.{field['name']}{_format_properties(field)}"
    children = node.get("children", [])
    hidden_count = node.get("count", 0) - len(children)
    # Hundreds of samples of one kind would obscure the rest of the file.
    is_long = len(children) > 4 * _MAX_SIMILAR_CHILDREN
    if is_long and ("children" in children[0] or "attributes" in children[0]):
        first_structure = _get_structure(children[0])
        similar = [child for child in children if _get_structure(child) == first_structure]
        if 2 * len(similar) > len(children):
            skipped = set(map(id, similar[_MAX_SIMILAR_CHILDREN:]))
            children = [child for child in children if id(child) not in skipped]
            hidden_count += len(skipped)
    for child in children:
        yield f"{indent}{child['name']}{'/' if 'children' in child else ''}{_format_properties(child)}"
        yield from _iterate_lines(child, indent + "  ")
    if hidden_count:
        yield f"{indent}... and {hidden_count:,} more"


def _get_structure(node: Node) -> object:
    children = [(child["name"], _get_structure(child)) for child in node.get("children", ())]
    return node.get("dtype"), len(node.get("shape", ())), list(node.get("attributes", ())), children


def _format_properties(node: Node) -> str:
    formatters: dict[str, Callable[[Any], str]] = {
        "shape": lambda shape: f"{node['dtype']} {format_shape(tuple(shape))}",
        "enum": lambda codes: "enum " + ", ".join(f"{name}={code}" for name, code in codes.items()),
        "chunks": lambda chunks: f"chunks {format_shape(tuple(chunks))}",
        "filters": "  ".join,
        "size": lambda size: f"{size:,} bytes" if size >= 0 else "a link to nothing",
        "link": "-> {}".format,
        "problem": "cannot be read: {}".format,
    }
    texts = (formatter(node[key]) for key, formatter in formatters.items() if key in node)
    return "".join(f"  {text}" for text in texts if text)
