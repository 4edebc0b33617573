"""A few examples of each reason for rejection, with thumbnails if the source can still be read."""

import contextlib
import json
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.core.batch import Batch, Rejected
from shardmill.core.errors import ShardmillError
from shardmill.dataset.manifest import REJECTED, Manifest
from shardmill.dataset.rejection_log import iterate_keys
from shardmill.engine.match.listing import get_file_stamps, read_listing
from shardmill.engine.match.partitioning import partition_files
from shardmill.engine.reading import read_partition
from shardmill.report.graphics import render_thumbnails
from shardmill.verification.replay import SourceReplay, select_rows

_MAX_EXAMPLES = 4
_MAX_THUMBNAILS = 3
_MAX_RENDERED_REASONS = 10

Reason = dict[str, Any]
"""Its `text`, `invalid` and `count`, and `examples`: lines of `rejected.jsonl`, one a sample."""


def list_reasons(directory: str, manifest: Manifest, replay: SourceReplay | None) -> list[Reason]:
    """Invalid samples first, and the most frequent first."""
    reasons: list[Reason] = [
        {"text": text, "invalid": invalid, "count": count, "examples": []}
        for invalid, counts in ((True, manifest.invalid), (False, manifest.filtered))
        for text, count in Counter(counts).most_common()
    ]
    if reasons:
        _read_examples(storage.join_path(directory, REJECTED), reasons)
    if reasons and replay:
        listing = read_listing(directory, manifest)
        for reason in reasons[:_MAX_RENDERED_REASONS]:
            for example in reason["examples"]:
                with contextlib.suppress(ShardmillError, OSError):
                    example["thumbnails"] = _render_sample(replay, listing, example)
    return reasons


def _read_examples(path: str, reasons: list[Reason]) -> None:
    # A filter may have rejected millions, so only lines of pending reasons are parsed.
    pending = {
        json.dumps({"reason": reason["text"], "invalid": reason["invalid"]})[1:-1].encode(): reason
        for reason in reasons
    }
    with storage.open_read(path) as file:
        for line in file:
            if substring := next(filter(line.__contains__, pending), None):
                entry, examples = json.loads(line), pending[substring]["examples"]
                examples.append(entry)
                # A line may stand for many samples. Only the first has a recorded value.
                for key in islice(iterate_keys(entry), 1, 1 + _MAX_EXAMPLES - len(examples)):
                    row = {} if key.row is None else {"row": key.row}
                    examples.append(entry | row | {"source": str(key), "value": None})
                if len(examples) >= min(_MAX_EXAMPLES, pending[substring]["count"]):
                    del pending[substring]
            if not pending:
                return


def _render_sample(replay: SourceReplay, listing: dict[str, Any], entry: Any) -> dict[str, str]:
    """The thumbnail URL of each of a few features of the rejected sample."""
    file = replay.stat_file(entry["file"])
    if get_file_stamps(file) != listing.get(file.key):
        return {}  # The file has changed since the conversion.
    rows = {entry.get("path", ""): np.array([entry.get("row", -1)])}
    for match in select_rows(partition_files(replay.source, [file]), rows):
        outcomes = () if isinstance(match, Rejected) else read_partition(replay.source, *match, ())
        for arrays in (outcome.arrays for outcome in outcomes if isinstance(outcome, Batch)):
            # Features that the rejection names are shown first.
            names = sorted(arrays, key=lambda name: f"'{name}'" not in entry["detail"])
            return render_thumbnails({name: arrays[name][0] for name in names[:_MAX_THUMBNAILS]})
    return {}
