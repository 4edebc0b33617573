"""Formats the summary of a run, and the forecast of `--preflight`."""

import math
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from shardmill import storage
from shardmill.console.terminal import escape_for_terminal
from shardmill.core.batch import NoteKind, classify_note
from shardmill.core.features import Field
from shardmill.core.units import format_count, format_size
from shardmill.dataset.manifest import REJECTED, Manifest
from shardmill.dataset.value_types import get_recorded_origins

if TYPE_CHECKING:
    from shardmill.engine.forecast import Forecast

_MAX_LINES = 12
_MAX_NAMES = 4
_QUOTED_NAME = re.compile(r"(?<!\w)'.*?'(?!\w)")


@dataclass(frozen=True)
class Summary:
    """The result of `shardmill.convert`. As text, it is what the command prints."""

    output: str
    manifest: Manifest
    before: Manifest | None
    """The manifest in `output` at the start of the run."""
    seconds: float
    resumed_shards: int
    unmatched: Sequence[str]
    """The globs that matched no file, which only an append allows."""
    is_overwrite: bool
    """An overwrite converts again, also if the result equals `before`."""

    @property
    def changed(self) -> bool:
        return self.is_overwrite or self.manifest != self.before

    def __str__(self) -> str:
        return "\n".join(self._format_lines())

    def __repr__(self) -> str:
        """The same text, since a notebook or a REPL shows the result of `convert` by its repr."""
        return escape_for_terminal(str(self))

    def _format_lines(self) -> Iterator[str]:
        manifest = self.manifest
        size = format_size(sum(shard.size for shard in manifest.shards))
        shards = Counter(shard.split for shard in manifest.shards)
        if self.changed:
            yield f"Wrote {self.output} ({size}) in {self.seconds:,.1f} s."
        else:
            yield f"{self.output} ({size}) is up to date: there was nothing to do."
        files = format_count(manifest.inputs.files, "file")
        yield _format_row("found", manifest.found, f"in {files}")
        yield _format_row("written", manifest.written)
        for split, records in manifest.splits.items():
            yield _format_row("", records, f"{split}, in {format_count(shards[split], 'shard')}")
        remark = f"listed in {storage.join_path(self.output, REJECTED)}"
        yield _format_row("rejected", manifest.rejected, remark if manifest.rejected else "")
        yield from _format_rejections(manifest.filtered, manifest.invalid)
        yield from _format_root(manifest.recipe, manifest.inputs.root)
        yield from _format_notes(manifest.notes, manifest.features)
        for name, origin in get_recorded_origins(manifest).items():
            if classes := origin.get("classes"):
                listing = ", ".join(f"{n} {text}" for n, text in enumerate(classes[:_MAX_LINES]))
                suffix = f", and {len(classes) - _MAX_LINES:,} more" if classes[_MAX_LINES:] else ""
                yield f"  Note: the classes of '{name}' are {listing}{suffix}"
        old_shards = self.before.shards if self.before else []
        new_shards = manifest.shards[len(old_shards) :]
        if old_shards and new_shards and manifest.shards[: len(old_shards)] == old_shards:
            yield f"  This run added {format_count(sum(shard.records for shard in new_shards), 'record')}."
        yield from _truncate_lines(f"  Note: no file matches {glob}" for glob in self.unmatched)
        if self.resumed_shards:
            yield f"  Kept {format_count(self.resumed_shards, 'shard')} from an interrupted run."


def _format_root(recipe: Mapping[str, Any], root: str) -> Iterator[str]:
    """A hash split follows the sample keys, and the default root follows the globs."""
    if (
        recipe.get("folds", len(recipe.get("split", ()))) < 2
        or recipe.get("split_by", "hash") != "hash"
    ):
        return
    if recipe.get("root"):
        yield f"  Split by hash. The root of the sample keys is {root}, and --root pins it."
    else:
        yield f"  Split by hash. The root of the sample keys is {root}, and follows the input globs."
        yield f"  --root {shlex.quote(root)} pins it, so that other globs keep each sample's split."


def format_forecast(forecast: "Forecast") -> Iterator[str]:
    counts, features = forecast.sample_counts, forecast.features
    tried = format_count(forecast.tried, "sample")
    yield f"Checked every file's header, and tried {tried}. Nothing was written."
    yield _format_row("found", counts.found, f"in {format_count(forecast.files, 'file')}")
    yield from _format_rejections({}, counts.invalid)
    yield from (f"    {line}" for line in counts.format_problems())
    yield from _format_notes(counts.notes, features)
    is_tfrecord = forecast.file_format == "tfrecord"
    yield from _truncate_lines(
        f"  {name}: {f}{f', as {f.encoding}' * is_tfrecord}" for name, f in features.items()
    )
    yield "Forecast:"
    yield _format_row("written", sum(forecast.splits.values()))
    yield from (_format_row("", records, split) for split, records in forecast.splits.items())
    yield from _format_rejections(forecast.filtered, {})
    yield f"  About {format_size(forecast.size)}, in {timedelta(seconds=math.ceil(forecast.seconds))}."


def _format_row(label: str, count: int, remark: str = "") -> str:
    return f"  {label:<9}{count:>13,}  {remark}".rstrip()


def _format_rejections(filtered: Mapping[str, int], invalid: Mapping[str, int]) -> Iterator[str]:
    yield from _truncate_lines(
        _format_row("", count, f"{kind}: {reason}")
        for kind, counts in (("filtered", filtered), ("invalid", invalid))
        for reason, count in Counter(counts).most_common()
    )


def _format_notes(notes: Mapping[str, int], features: Mapping[str, Field]) -> Iterator[str]:
    yield from _truncate_lines(f"  Note: {note}" for note in merge_similar_notes(notes))
    yield from _truncate_lines(
        f"  Note: '{name}' varies along axis {', '.join(map(str, axes))}; records carry '{name}/shape'"
        for name, field in features.items()
        if (axes := [axis for axis, size in enumerate(field.shape) if size is None])
    )


def merge_similar_notes(notes: Mapping[str, int]) -> Iterator[str]:
    """Merges the notes that differ only in quoted names. Notes on unreadable data come first."""
    notes_by_template: dict[str, list[str]] = {}
    for note in sorted(notes, key=lambda note: classify_note(note) is not NoteKind.UNREADABLE):
        notes_by_template.setdefault(_QUOTED_NAME.sub("''", note), []).append(note)
    for similar in notes_by_template.values():
        text, counts = similar[0], {notes[note] for note in similar}
        if other_names := [_QUOTED_NAME.findall(note)[0] for note in similar[1:_MAX_NAMES]]:
            prefix = f"{text}," if text.endswith("'") else f"{text.rstrip('.')}. Likewise"
            suffix = f" and {len(similar) - _MAX_NAMES:,} more" if similar[_MAX_NAMES:] else ""
            text = f"{prefix} {', '.join(other_names)}{suffix}"
        count_suffix = f" ({'up to ' if len(counts) > 1 else ''}{max(counts):,} times)"
        yield text + (count_suffix if max(counts) > 1 else "")


def _truncate_lines(lines: Iterable[str]) -> Iterator[str]:
    all_lines = list(lines)
    yield from all_lines[:_MAX_LINES]
    if len(all_lines) > _MAX_LINES:
        yield f"  ... and {len(all_lines) - _MAX_LINES:,} more."
