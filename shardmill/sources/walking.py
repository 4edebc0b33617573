"""Walks the tree of a file in natural order, and finds the locations of samples."""

import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from shardmill.core.errors import Invalid
from shardmill.input_formats import conventions
from shardmill.input_formats.base import ArrayTree, Entry, LazyArray
from shardmill.storage import get_natural_sort_key
from shardmill.storage.globs import compile_name_pattern, expand_braces

_MAX_LISTED_PATHS = 32
_get_name = operator.attrgetter("name")
_DIGITS_TO_ZERO = str.maketrans("123456789", "0" * 9)


class OmissionCounts(Counter[str]):
    """Counts omitted arrays and groups, by the text of its note."""

    def add_path(self, path: str, reason: str = "") -> None:
        reason = reason.replace(f"'{path}'", "it", 1)
        self[f"'{path}'{reason and ': '}{reason}"] += 1

    def add_all(self, group: str, names: Sequence[str]) -> None:
        if len(names) > _MAX_LISTED_PATHS:
            self[f"other arrays and groups in '{group or '/'}'"] += len(names)
        else:
            for name in names:
                self.add_path(join_path(group, name))


def join_path(group: str, name: str) -> str:
    return f"{group}/{name}" if group else name


def sample_evenly[T](items: Sequence[T], count: int) -> Sequence[T]:
    """At most `count` items, evenly spaced from the first to the last."""
    if len(items) <= count:
        return items
    return [items[index * (len(items) - 1) // (count - 1)] for index in range(count)]


def sort_entries(entries: Sequence[Entry], max_count: int | None = None) -> Sequence[Entry]:
    """Sorts entries naturally. Samples them evenly if there are more than `max_count`."""
    entries = sample_evenly(sorted(entries, key=_get_name), max_count or len(entries))
    # Names that are equally padded are in order already, and natural keys are slow to make.
    if len(set("/".join(map(_get_name, entries)).translate(_DIGITS_TO_ZERO).split("/"))) == 1:
        return entries
    return sorted(entries, key=lambda entry: get_natural_sort_key(entry.name))


class TreeWalker:
    """Visits at most `max_entries` of each group, and counts the nodes that it omits."""

    def __init__(self, tree: ArrayTree, max_entries: int | None = None) -> None:
        self._tree, self._max_entries, self.omitted = tree, max_entries, OmissionCounts()

    def get_node_or_error(self, path: str) -> LazyArray | Invalid | None:
        try:
            return self._tree.get_node(path)
        except Invalid as error:
            return error

    def fails_with(self, reason: str, path: str) -> bool:
        return isinstance(node := self.get_node_or_error(path), Invalid) and node.reason == reason

    def list_children(self, group: str, root: str) -> list[tuple[str, object]]:
        """Paths and identities, without indexes and without soft links to elsewhere in `root`."""
        children, omit = [], self.omitted.add_path
        entries = sort_entries(self._tree.list_entries(group), self._max_entries)
        for name, target, identity in entries:
            path = join_path(group, name)
            if conventions.is_internal(name):
                omit(name, "an index or store of the program that wrote the file.")
            elif target is not None and (_is_within(root, target) or _is_within(target, group)):
                node = self.get_node_or_error(path)
                omit(path, node.detail if isinstance(node, Invalid) else f"a link to '/{target}'.")
            else:
                children.append((path, identity))
        return children

    def iterate_arrays(self, start: str, root: str) -> Iterator[tuple[str, LazyArray | Invalid]]:
        """All arrays at or below `start`, which is in `root`."""
        seen: set[object] = set()
        pending: list[tuple[str, object]] = [(start, None)]
        while pending:
            path, identity = pending.pop()
            if (node := self.get_node_or_error(path)) is not None:
                yield path, node
            elif identity in seen:
                self.omitted.add_path(path, "another name for a group that is already read.")
            else:
                seen.update([identity] if identity else [])
                try:
                    pending += reversed(self.list_children(path, root))
                except Invalid as error:
                    yield path, error

    def iterate_locations(self, start: str, root: str, sample: str | None) -> Iterable[str]:
        """The paths of the samples in `start`: its arrays if each is a sample, or else itself."""
        return (p for p, _ in self.iterate_arrays(start, root)) if sample == "dataset" else (start,)

    def match_paths(self, within: str | None) -> list[str]:
        """The paths that a glob matches, in natural order. They are not opened."""
        if not within or not within.strip("/"):
            return [""]
        globs = [alternative.strip("/").split("/") for alternative in expand_braces(within)]
        return list(self._match_below("", globs, set()))

    def _match_below(self, group: str, globs: list[list[str]], seen: set[object]) -> Iterator[str]:
        entries, prefix = self._tree.list_entries(group), join_path(group, "")
        remainders = _advance_globs([entry.name for entry in entries], globs)
        matching = [entry for entry in entries if entry.name in remainders]
        unmatched = [entry.name for entry in entries if entry.name not in remainders]
        for name, target, identity in sort_entries(matching, self._max_entries):
            path = prefix + name
            if target and target != path and target.removeprefix(prefix) in remainders:
                self.omitted.add_path(path, f"a link to '/{target}'.")
            elif [] in remainders[name]:
                yield path
            elif identity not in seen and self._tree.get_node(path) is None:
                seen.update([identity] if identity else [])
                yield from self._match_below(path, remainders[name], seen)
            else:
                unmatched.append(name)
        self.omitted.add_all(group, unmatched)


def _is_within(group: str, path: str) -> bool:
    return not group or f"{path}/".startswith(f"{group}/")


def _advance_globs(names: list[str], globs: list[list[str]]) -> dict[str, list[list[str]]]:
    """For each name that starts one of the globs, the segments that remain to be matched."""
    remainders: dict[str, list[list[str]]] = {}
    for glob in globs + [glob[1:] or ["*"] for glob in globs if glob[0] == "**"]:
        head, remainder = glob[0], glob if glob[0] == "**" else glob[1:]
        matches = filter(compile_name_pattern(head, include_hidden=True), names)
        visible = itertools.filterfalse(conventions.is_internal, matches)
        matched = dict.fromkeys([head] if head in names else visible, [remainder])  # noqa: RUF024
        for name in matched.keys() & remainders.keys():
            known = remainders[name]
            matched[name] = known if remainder in known else [*known, remainder]
        remainders |= matched
    return remainders
