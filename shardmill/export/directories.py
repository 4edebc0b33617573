"""Validates the input dataset, the output directory and the environment of an export."""

import importlib.util
import os
import platform
import shlex
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import BinaryIO

from shardmill import storage
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.dataset.manifest import Manifest, load_tfrecord_manifest
from shardmill.loaders.base import require_framework

PREPROCESSED_FLAG = "--preprocessed_inputs"
PREPROCESSED_HELP = "serving inputs have been through the recipe's steps up to its last Python step"
_FileContext = AbstractContextManager[BinaryIO]


def load_manifest_with_features(directory: str) -> Manifest:
    manifest = load_tfrecord_manifest(directory)
    if not manifest.features:
        raise UsageError(
            f"{directory} holds records that were copied without being parsed, so their features "
            "are not known. Use a dataset that a conversion wrote."
        )
    return manifest


@contextmanager
def prepare_empty_directory(directory: str) -> Iterator[Callable[[str], _FileContext]]:
    """Raises if `directory` has files. Yields `create_file(name)`, whose files an error deletes."""
    if storage.file_exists(directory) or next(storage.match_below(directory, "**"), None):
        raise UsageError(f"{directory} is not empty. Delete it, or choose another --output.")
    with ExitStack() as cleanup:

        def create_file(name: str) -> _FileContext:
            cleanup.callback(storage.delete_file, path := storage.join_path(directory, name))
            return storage.create_file(path)

        yield create_file
        cleanup.pop_all()


def require_tft(command: str, arguments: Sequence[str]) -> None:
    """Raises unless `shardmill COMMAND ARGUMENTS` can import tf.Transform. Mutes TensorFlow's log."""
    if sys.version_info >= (3, 14) and importlib.util.find_spec("tensorflow_transform") is None:
        raise ShardmillError(
            f"shardmill {command} needs tf.Transform, which needs Python 3.13. This is Python "
            f"{platform.python_version()}. In a shardmill checkout, run:\n"
            "  python3.13 -m venv ~/.venv-tft\n"
            '  ~/.venv-tft/bin/pip install ".[tensorflow]"\n'
            "Then, in the current directory:\n"
            f"  ~/.venv-tft/bin/shardmill {command} {shlex.join(arguments)}\n"
            "Without python3.13, create the environment with: "
            "uv venv --seed --python 3.13 ~/.venv-tft"
        )
    require_framework("tensorflow_transform", f"shardmill {command}")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
