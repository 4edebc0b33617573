"""The one element type: named arrays with a leading sample axis, and a key for each sample."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from shardmill.core.features import Array, Column, Indices, take_samples
from shardmill.core.file_info import FileInfo


class InputFile(NamedTuple):
    """A matched file. Its `key` is its path below the root, so it survives moving the directory."""

    key: str
    info: FileInfo
    companions: tuple[FileInfo, ...] = ()
    """In the order of `Source.companions`. One that does not exist has a negative size."""
    preceding: tuple["InputFile", ...] = ()
    """With `concat`, the nearest earlier files of the series, nearest first."""
    following: tuple["InputFile", ...] = ()

    @property
    def path(self) -> str:
        return self.info.path


class SourceLocation(NamedTuple):
    """A file, or the group or dataset at `path` inside it."""

    file: InputFile
    path: str = ""

    @classmethod
    def from_key(cls, key: str, path: str) -> "SourceLocation":
        """Returns a location without file metadata, which is sufficient for provenance."""
        return cls(InputFile(key, FileInfo("", -1)), path)


class Key(NamedTuple):
    """The provenance of one sample."""

    file: str
    path: str = ""
    row: int | None = None
    """The index of the row, tile or record, if the location holds several samples."""
    part: int | None = None
    """The index among the samples that a step produced from one."""

    def __str__(self) -> str:
        path = f":{self.path}" if self.path else ""
        row = "" if self.row is None else f"[{self.row}]"
        part = "" if self.part is None else f"#{self.part}"
        return f"{self.file}{path}{row}{part}"


@dataclass(frozen=True, slots=True)
class Keys:
    """The keys of many samples, as columns. `location` indexes `locations`; -1 stands for no row or part."""

    locations: tuple[SourceLocation, ...]
    location: Indices
    row: Indices
    part: Indices

    @classmethod
    def from_location(cls, location: SourceLocation) -> "Keys":
        """Returns the key of a location that is one sample."""
        return cls((location,), np.array([0]), np.array([-1]), np.array([-1]))

    @classmethod
    def concatenate_all(cls, key_sets: Sequence["Keys"]) -> "Keys":
        """Concatenates one or more sets of keys, and keeps only the locations that they use."""
        location_indices: dict[SourceLocation, int] = {}
        location = []
        for keys in key_sets:
            used = np.flatnonzero(np.bincount(keys.location, minlength=len(keys.locations)))
            new_indices = np.zeros(len(keys.locations), np.int64)
            new_indices[used] = [
                location_indices.setdefault(keys.locations[i], len(location_indices))
                for i in used.tolist()
            ]
            location.append(new_indices[keys.location])
        row = np.concatenate([keys.row for keys in key_sets])
        part = np.concatenate([keys.part for keys in key_sets])
        return cls(tuple(location_indices), np.concatenate(location), row, part)

    def __len__(self) -> int:
        return len(self.location)

    def __getitem__(self, index: int) -> Key:
        file, path = self.locations[self.location[index]]
        row, part = int(self.row[index]), int(self.part[index])
        return Key(file.key, path, row if row >= 0 else None, part if part >= 0 else None)

    def take(self, indices: Indices | slice) -> "Keys":
        return Keys(self.locations, self.location[indices], self.row[indices], self.part[indices])


@dataclass(frozen=True, slots=True)
class Batch:
    """One or more samples. Arrays may be read-only views: a step makes new ones."""

    arrays: dict[str, Column]
    keys: Keys

    def __post_init__(self) -> None:
        for name, column in self.arrays.items():
            if len(column) != len(self.keys):
                raise ValueError(f"'{name}' has {len(column)} values for {len(self.keys)} samples")

    def __len__(self) -> int:
        return len(self.keys)

    def take(self, indices: Indices | slice) -> "Batch":
        arrays = {name: take_samples(column, indices) for name, column in self.arrays.items()}
        return Batch(arrays, self.keys.take(indices))

    def replace_column(self, name: str, column: Column) -> "Batch":
        return Batch({**self.arrays, name: column}, self.keys)


@dataclass(frozen=True, slots=True)
class Rejected:
    """Samples that will not be written, all for one reason."""

    keys: Keys
    reason: str
    """A short phrase that the summary counts by."""
    detail: str
    """The expected and the actual value, as a sentence."""
    invalid: bool = True
    """False if a filter dropped the samples."""
    values: Array | None = None
    """For each sample, the value that failed."""

    def take(self, indices: Indices | slice) -> "Rejected":
        values = None if self.values is None else self.values[indices]
        return Rejected(self.keys.take(indices), self.reason, self.detail, self.invalid, values)


ALIAS_NOTE_PREFIX = "left out links to files that are converted under another name"
DEFERRAL_NOTE_SUFFIX = "for the next --append, since it is still open for writing"


class NoteKind(Enum):
    INFO = auto()
    OMITTED = auto()
    """Input data that the dataset does not hold."""
    UNREADABLE = auto()
    """An array that is omitted because opening it failed."""
    ALIAS = auto()
    """Files that are omitted because they are converted under another name."""
    DEFERRED = auto()
    """A file that is open for writing, and is postponed to the next append."""

    @property
    def is_omission(self) -> bool:
        return self in (NoteKind.OMITTED, NoteKind.UNREADABLE, NoteKind.ALIAS)


@dataclass(frozen=True, slots=True)
class Note:
    """A message that the summary counts by its `text`."""

    text: str
    count: int = 1
    kind: NoteKind = NoteKind.INFO


def classify_note(text: str) -> NoteKind:
    """Returns the kind of a stored note. Manifests and `SampleCounts` keep only its text."""
    if text.startswith(ALIAS_NOTE_PREFIX):
        return NoteKind.ALIAS
    if text.startswith("left out "):
        return NoteKind.UNREADABLE if "': it " in text else NoteKind.OMITTED
    return NoteKind.DEFERRED if text.endswith(DEFERRAL_NOTE_SUFFIX) else NoteKind.INFO
