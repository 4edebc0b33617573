"""The names of shards."""

import re
import string
from collections.abc import Iterable
from dataclasses import dataclass

TRAIN = "train"
"""The default split, and the one that statistics come from."""

DEFAULT_STEM = "{split}-{index:05d}"
DEFAULT_TEMPLATE = f"{DEFAULT_STEM}.tfrecord"
_RESERVED_NAMES = {
    "manifest.json",
    "rejected.jsonl",
    "report.html",
    "statistics.npz",
    "statistics.json",
    "index",
}


@dataclass(frozen=True)
class NameTemplate:
    """A format string over `split`, `index`, `count` and `stem`.

    `stem` is an input file's key without its extension. With it, no shard holds samples of two
    files, `index` and `count` are those within the file, and without `index` a file is one shard.
    """

    text: str

    @property
    def fields(self) -> set[str]:
        return {name for _, name, _, _ in string.Formatter().parse(self.text) if name is not None}

    def validate_splits(self, splits: Iterable[str]) -> None:
        """Raises `ValueError` unless every shard gets a unique, valid file name."""
        if unknown := self.fields - {"split", "index", "count", "stem"}:
            raise ValueError(
                f"{{{min(unknown)}}} is not one of {{split}}, {{index}}, {{count}} and {{stem}}"
            )
        if any("{" in (spec or "") for _, _, spec, _ in string.Formatter().parse(self.text)):
            raise ValueError("a format is written out, as in {index:05d}, with no field inside it")
        names = [self.format_name(split, n, 2, f"s{n}") for split in splits for n in range(2)]
        if len(set(names)) < len(names):
            raise ValueError("it needs {index}, and {split} too if there are several splits")
        if any(re.search(r"(^|/)([./]|$)|^index/|[\\\0]", name) for name in names):
            raise ValueError(
                "it must give a name inside the dataset's directory, with no leading dot and "
                "not in index/"
            )
        if reserved := _RESERVED_NAMES.intersection(name.partition("/")[0] for name in names):
            raise ValueError(f"the name {min(reserved)} is taken by a file of the dataset")

    def format_name(self, split: str, index: int, count: int, stem: str = "") -> str:
        return self.text.format(split=split, index=index, count=count, stem=stem)

    def compile_pattern(self, splits: Iterable[str]) -> re.Pattern[str]:
        """Matches every name that a loader could mistake for one of these shards."""
        wildcards = {None: "", "stem": ".+", "split": f"(?:{'|'.join(map(re.escape, splits))})"}
        parts = string.Formatter().parse(self.text.removesuffix(".gz"))
        body = "".join(
            re.escape(text) + wildcards.get(name, " *[0-9]+") for text, name, *_ in parts
        )
        return re.compile(body + r"(\.gz)?")
