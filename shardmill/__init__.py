"""Turns HDF5, numpy and raw files into sharded TFRecords, and reads them back.

Names are imported on first use, so that reading a dataset does not import Beam.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shardmill.api import convert as convert
    from shardmill.api import stream as stream
    from shardmill.core.errors import Invalid as Invalid
    from shardmill.core.errors import ShardmillError as ShardmillError
    from shardmill.core.errors import UsageError as UsageError
    from shardmill.loaders.dataset import Dataset as Dataset
    from shardmill.loaders.dataset import open as open
    from shardmill.loaders.mixture import interleave as interleave
    from shardmill.recipe import Recipe as Recipe
    from shardmill.recipe import load_recipe as load_recipe
    from shardmill.steps import *  # noqa: F403

_EXPORTS = {
    "api": "convert stream",
    "loaders.dataset": "Dataset open",
    "loaders.mixture": "interleave",
    "core.errors": "Invalid ShardmillError UsageError",
    "recipe": "Recipe load_recipe",
    "steps": "Cast Clip DecodeImage Drop ExpectDtype ExpectFinite ExpectShape Filter Finite "
    "FlatMap InRange Map MapBatch MinNonzero Rename Reshape Resize Slice Transpose",
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names.split()}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'shardmill' has no attribute '{name}'")
    return getattr(importlib.import_module(f"shardmill.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_MODULE_BY_NAME)
