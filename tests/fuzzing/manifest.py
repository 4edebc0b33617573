"""A manifest, damaged as text or with other values, under all that reads a dataset."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import shardmill
from shardmill.cli.commands import inspect
from shardmill.core.errors import ShardmillError
from shardmill.verification.integrity import verify_dataset
from tests.fuzzing.edits import EDIT, FLIP, edited
from tests.fuzzing.small_dataset import read_sources, to_lists, write_dataset

_VALUES = [
    *(None, True, -1, 0, 1, 7, 2**31, 2**63, 10**30, 0.5, float("nan"), [], {}, [None], [0, None]),
    *([1] * 70, [2**40, 2**40], {"a": 1}, "", "a" * 300, "\ud800", "index", "../in/2.h5"),
    *("manifest.json", "rejected.jsonl", "statistics.npz", "none", "torch", "raw", "int64_list"),
    *("float_list", "bytes_list", "string", "object", "bool", "int8", "float64", "V0", "U1", "i,i"),
]


class Target:
    """Input: a mode, then edits to the text, or pairs of a node of the tree and its new value."""

    def __init__(self, scratch: Path) -> None:
        self._directory = write_dataset(scratch)
        self._path = self._directory / "manifest.json"
        self._tree = json.loads(self._path.read_bytes())
        self._tree["inputs"]["root"] = "/in"  # So that an input means the same in any directory.
        self._tree["recipe"] |= {"input": ["/in"], "output": "/out"}
        self._text = json.dumps(self._tree).encode()
        self._features = shardmill.open(self._directory).features
        self._samples = to_lists(shardmill.open(self._directory))
        self.seeds = [
            b"\0" + EDIT.pack(offset, FLIP, 0) for offset in range(0, len(self._text), 97)
        ]
        self.seeds += [bytes([1, position, position]) for position in range(0, 70, 3)]

    def __call__(self, data: bytes) -> None:
        changed = (
            self._rewrite_values(data[1:]) if data[:1] > b"\0" else edited(self._text, data[1:])
        )
        self._path.write_bytes(changed)
        try:
            self._read_dataset(as_json=len(data) % 2 == 1)
        except OSError as error:  # A name may be that of a directory, or too long.
            assert error.filename, "the message names no file"

    def _read_dataset(self, as_json: bool) -> None:
        with contextlib.suppress(ShardmillError):
            dataset = shardmill.open(self._directory)
            samples = to_lists(dataset)
            assert len(samples) == len(dataset)
            assert samples == self._samples or dataset.features != self._features
            assert all(statistics.count is not None for statistics in dataset.statistics.values())
        read_sources(self._directory)
        with contextlib.suppress(ShardmillError):
            verify_dataset(self._directory)
        with contextlib.suppress(ShardmillError), contextlib.redirect_stdout(io.StringIO()):
            inspect.main([str(self._directory), *["--json"] * as_json])

    def _rewrite_values(self, script: bytes) -> bytes:
        tree = json.loads(self._text)
        for position, choice in zip(script[:8:2], script[1::2], strict=False):
            slots = list(_list_slots(tree))
            owner, key = slots[position % len(slots)]
            owner[key] = json.loads(json.dumps(_VALUES[choice % len(_VALUES)]))
        return json.dumps(tree).encode()


def _list_slots(node: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _list_slots(node[key])
