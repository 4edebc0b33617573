"""Restores a fixture to the path and modification times that release 0.1.0 saw.

A fixture directory holds:

    command.json   the arguments of `shardmill`, relative to the fixture directory
    input/         the files that the release converted
    output/        the dataset that it wrote
    new_input/     files to copy into input/ before an `--append`
    values.json    in changed/ only: the samples as the release read them back
"""

import contextlib
import fcntl
import importlib
import json
import os
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import shardmill

FIXTURES_DIRECTORY = Path(__file__).with_name("fixtures")

WORK_ROOT = Path("/tmp/shardmill-fixtures")
"""Fixed, since manifests record absolute paths and some pipelines hash them into their settings."""

MODIFIED_NS = 1_700_000_000 * 10**9
"""The modification time of every input in the listings. git does not store it."""


@dataclass(frozen=True)
class RestoredFixture:
    directory: Path

    @property
    def input_directory(self) -> Path:
        return self.directory / "input"

    @property
    def output_directory(self) -> Path:
        return self.directory / "output"

    @property
    def command(self) -> list[str]:
        """The subcommand and flags that wrote the dataset. Paths are relative to `directory`."""
        return json.loads((self.directory / "command.json").read_text())

    def run_command(self, *extra_flags: str) -> int:
        """Runs `command` again in this process. A failure raises `ShardmillError`."""
        pipeline, *flags = self.command
        module = importlib.import_module(f"shardmill.beam_pipelines.{pipeline}")
        with contextlib.chdir(self.directory):
            return module.main([*flags, *extra_flags, "--workers", "1"])

    def run_verify(self, *flags: str) -> int:
        """Runs `shardmill verify` on the dataset in this process."""
        module = importlib.import_module("shardmill.cli.commands.verify")
        with contextlib.chdir(self.directory):
            return module.main(["output", *flags])

    def add_new_inputs(self) -> None:
        shutil.copytree(self.directory / "new_input", self.input_directory, dirs_exist_ok=True)

    def snapshot_output(self) -> dict[str, tuple[bytes, int]]:
        """The content and modification time of each file of the dataset, by relative path."""
        return {
            str(path.relative_to(self.output_directory)): (
                path.read_bytes(),
                path.stat().st_mtime_ns,
            )
            for path in self.output_directory.rglob("*")
            if path.is_file()
        }


def list_fixtures(category: str) -> list[str]:
    """The names of the fixtures in `category`: 'unchanged' or 'changed'."""
    return sorted(f"{category}/{path.name}" for path in (FIXTURES_DIRECTORY / category).iterdir())


@contextlib.contextmanager
def reserve_directory(name: str) -> Iterator[Path]:
    """Yields the absent work directory of fixture `name`, locked against concurrent test runs."""
    directory = WORK_ROOT / name
    directory.parent.mkdir(parents=True, exist_ok=True)
    with open(f"{directory}.lock", "w") as lock_file:
        # Unlike flock, lockf is not inherited by forked workers.
        fcntl.lockf(lock_file, fcntl.LOCK_EX)
        shutil.rmtree(directory, ignore_errors=True)
        try:
            yield directory
        finally:
            shutil.rmtree(directory, ignore_errors=True)


def reset_modification_times(directory: Path) -> None:
    for path in directory.rglob("*"):
        os.utime(path, ns=(MODIFIED_NS, MODIFIED_NS))


@contextlib.contextmanager
def restore_fixture(name: str) -> Iterator[RestoredFixture]:
    """Yields a disposable copy of fixture `name`, such as 'changed/padded_tiles'."""
    with reserve_directory(name) as directory:
        shutil.copytree(FIXTURES_DIRECTORY / name, directory, symlinks=True)
        reset_modification_times(directory / "input")
        yield RestoredFixture(directory)


def list_splits(dataset_directory: Path) -> list[str]:
    manifest = json.loads((dataset_directory / "manifest.json").read_text())
    return list(dict.fromkeys(shard["split"] for shard in manifest["shards"]))


def serialize_samples(dataset_directory: Path) -> list[dict]:
    """Every sample with its split and source, as JSON values that compare bit for bit."""
    samples = []
    for split in list_splits(dataset_directory):
        dataset = shardmill.open(dataset_directory, split)
        for index, sample in enumerate(dataset):
            features = {name: _serialize_value(value) for name, value in sample.items()}
            source = str(dataset.source(index))
            samples.append({"split": split, "source": source, "features": features})
    return samples


def _serialize_value(value) -> str:
    if isinstance(value, bytes):
        return repr(bytes(value))
    array = np.asarray(value)
    return f"{array.dtype} {array.tolist()!r}"
