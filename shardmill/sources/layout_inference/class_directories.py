"""Infers class labels from directory names, and distinguishes class from split directories."""

import posixpath
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import UsageError
from shardmill.sources import patterns
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError, Choice

_SPLIT_NAME = re.compile(rf"{patterns.SPLIT_WORD}[ _-]?(?:set|data|images|imgs|split)?[0-9]*", re.I)
"""A whole name, such as `Testing`, `val2017` or `train_set`."""
_NO_CLASSES = Choice({"features": "image"}, "there are no classes")


def has_class_directories(
    layout: Layout, files: Sequence[InputFile], known_classes: Collection[str]
) -> bool:
    """Whether `files` are all in `known_classes`, or in several directories that are not splits."""
    if set(known_classes).issuperset(_list_part_values(layout, files, "folder")):
        return True
    by_directory = {posixpath.dirname(file.path): file for file in files}
    split_directories = find_split_directories(by_directory.values(), layout.split_globs)
    labelled = {path: file for path, file in by_directory.items() if path not in split_directories}
    if len(_list_part_values(layout, labelled.values(), "folder")) < 2:
        return False
    if split_directories:
        raise AmbiguousLayoutError(
            f"{by_directory[min(split_directories)].key} lies directly in a split's directory, so "
            f"it has no class, unlike {next(iter(labelled.values())).key}. To keep the classes, "
            "convert the images that have none into another dataset.",
            [_NO_CLASSES],
        )
    for directory, file in labelled.items():
        while directory := directory.rpartition("/")[0]:
            if directory in labelled:
                all_classes = {"features": "image,label,class_name"}
                raise AmbiguousLayoutError(
                    f"{file.key} is in a subdirectory of the directory of {labelled[directory].key}, "
                    "so it is ambiguous which directories are classes. Use a glob for one depth.",
                    [Choice(all_classes, "each directory is a class"), _NO_CLASSES],
                )
    return True


def with_classes(origin: Origin, layout: Layout, files: Sequence[InputFile]) -> Origin:
    """Sets the missing `classes` of a label that is read from a part of the path."""
    if origin.read_as != "label" or origin.classes is not None or not origin.part:
        return origin
    if origin.part == "folder" and (paths := find_split_directories(files, layout.split_globs)):
        raise UsageError(
            f"the label comes from each file's directory, but {min(paths)} holds a split, not "
            "a class. Remove the label feature, or list its 'classes' in a recipe."
        )
    return origin.model_copy(update={"classes": _list_part_values(layout, files, origin.part)})


def _list_part_values(layout: Layout, files: Iterable[InputFile], part: str) -> tuple[str, ...]:
    matches = (patterns.match_pattern(layout.pattern, file.path) for file in files)
    return patterns.sort_classes({match.parts[part] for match in matches if match})


def find_split_directories(
    files: Iterable[InputFile], split_globs: Mapping[str, Sequence[str]]
) -> set[str]:
    """The paths of the directories of `files` that hold a split.

    `split_globs` has the globs of each of `split_inputs`, or no glob for each of `keep_splits`.
    """
    components = {posixpath.dirname(f.path): posixpath.dirname(f.key).split("/") for f in files}
    kept_names = {name for name, globs in split_globs.items() if not globs}
    conventional = {next(filter(_SPLIT_NAME.fullmatch, c), "") for c in components.values()} - {""}
    # At least two names like `train` are required, since one may be a class.
    outer_names = kept_names or (conventional if len(conventional) > 1 else set())
    # Only the outermost name counts, since `test/train/1.png` may show a train.
    split_directories = {
        directory
        for directory, names in components.items()
        if names[-1] in outer_names and outer_names.isdisjoint(names[:-1])
    }
    other_names = [posixpath.basename(path) for path in components.keys() - split_directories]
    for globs in split_globs.values():
        bases = {storage.split_glob(storage.make_absolute(glob))[0] for glob in globs}
        if len(bases) == 1 and other_names.count(posixpath.basename(min(bases))) == 1:
            split_directories |= bases & components.keys()
    names = {posixpath.basename(directory) for directory in components}
    return set(components) if _are_split_names(names, split_globs) else split_directories


def _are_split_names(names: Collection[str], split_names: Collection[str]) -> bool:
    """Whether every name is a split's, as in `train/train/1.png` beside `test/test/1.png`."""
    if len(names) < 2:
        return False
    if all(name in split_names or _SPLIT_NAME.fullmatch(name) for name in names):
        return True
    matches = [patterns.SPLIT_IN_NAME.search(name) for name in names]
    return all(matches) and len({match[1].lower() for match in matches if match}) > 1
