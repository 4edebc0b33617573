"""The fast import of Beam, which otherwise dominates the run time of a small job."""

import functools
import gc
import importlib
import logging
import os
import sys
import threading
from contextlib import suppress
from typing import Any

_THIRD_PARTY_MODULES = ("pandas", "pyarrow", "pymongo", "bson", "boto3", "requests", "dill")
_OPTIONAL_MODULES = ("absl", "regex", "redis", "tenacity")
_GOOGLE_MODULES = ("apitools", "google.cloud", "google.auth", "google.api_core")
_CONNECTOR_MODULES = _THIRD_PARTY_MODULES + _OPTIONAL_MODULES + _GOOGLE_MODULES
"""Beam loads these if they are installed, for connectors that local runs do not use."""
_ARROW_ALLOCATOR_VARIABLE = "JE_ARROW_MALLOC_CONF"


def import_beam(*, lean: bool = False) -> None:
    """Skips the garbage collector's passes over Beam's many objects.

    A `lean` Beam loads in under half the time. It lacks its connectors, and the collector skips
    it, for the life of the process. So it is only for a command that runs on this machine.
    """
    if "apache_beam" not in sys.modules:
        _load_beam_modules(lean)
    if (ipython := sys.modules.get("IPython")) and ipython.get_ipython():
        # Applying a transform there imports Interactive Beam, which fails without pandas 2. Beam has
        # no option for this, and the user's own `Pipeline` is out of shardmill's control.
        vars(sys.modules["apache_beam.pipeline"])["alter_label_if_ipython"] = _alter_label


def _alter_label(transform: Any, inputs: Any) -> None:
    if _can_import_interactive_beam():
        sys.modules["apache_beam.utils.interactive_utils"].alter_label_if_ipython(transform, inputs)


@functools.cache
def _can_import_interactive_beam() -> bool:
    with suppress(Exception):  # An unsupported pandas raises AttributeError, among others.
        return bool(importlib.import_module("apache_beam.runners.interactive.interactive_beam"))
    return False


class _ImportBlocker:
    """Hides modules from the thread that creates it. Other threads may need them meanwhile."""

    def __init__(self, names: tuple[str, ...]) -> None:
        self._names, self._thread = names, threading.current_thread()

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name in self._names and threading.current_thread() is self._thread:
            raise ModuleNotFoundError(f"No module named '{name}'", name=name)


def _load_beam_modules(lean: bool) -> None:
    blocker = _ImportBlocker(_CONNECTOR_MODULES if lean else ())
    was_gc_enabled, disabled_log_level = gc.isenabled(), logging.root.manager.disable
    gc.disable()
    logging.disable(logging.WARNING)
    sys.meta_path = [blocker, *sys.meta_path]  # A new list, since other threads iterate over it.
    # Beam imports pyarrow, whose optional allocator would start a thread and so rule out forking.
    has_allocator_config = _ARROW_ALLOCATOR_VARIABLE in os.environ
    os.environ.setdefault(_ARROW_ALLOCATOR_VARIABLE, "background_thread:false")
    try:
        import apache_beam.io.gcp.pubsub  # noqa: F401  # Each `Write` would import it, in full.
    finally:
        if not has_allocator_config:
            os.environ.pop(_ARROW_ALLOCATOR_VARIABLE, None)
        sys.meta_path = [finder for finder in sys.meta_path if finder is not blocker]
        logging.disable(disabled_log_level)
        if lean:
            gc.freeze()
        if was_gc_enabled:
            gc.enable()
