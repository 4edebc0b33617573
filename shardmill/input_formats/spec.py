"""The description of an input format, by which it is recognized without importing its library."""

import functools
import pkgutil
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from shardmill.input_formats.base import ArrayTree
from shardmill.input_formats.contiguous import ByteSource
from shardmill.input_formats.trees import InputHandle


class InputFormat(Protocol):
    def __call__(self, handle: InputHandle, /) -> ArrayTree:
        """Reads the input's metadata, and no array values. Raises `Invalid` if it is corrupt."""


@dataclass(frozen=True)
class FormatSpec:
    """A registry entry: how to recognize a format without importing its library."""

    title: str
    open_tree: InputFormat | str
    """A string is an import path, such as `package.module:function`, loaded on first use."""
    signatures: tuple[bytes, ...] = ()
    suffixes: tuple[str, ...] = ()
    """They identify a format with no `signatures`, and break ties between the others."""
    directory_markers: tuple[str, ...] = ()
    """A directory that holds a file with one of these names is one input."""
    find_signature: Callable[[ByteSource], bool] | None = None
    """Searches a file that no format's `signatures` or `suffixes` match, or that several do."""
    has_weak_signature: bool = False
    """Whether unrelated files often start with one of `signatures`."""
    is_image: bool = False
    """Whether `open_tree` returns an `EncodedImage`."""
    is_table: bool = False
    """Whether `open_tree` returns a `TableTree`."""
    header_pattern: bytes | None = None
    """A regular expression for the first `HEADER_BYTES`, for a signature that is not a prefix."""
    media_feature: str | None = None
    """The main feature's name, if a file is one sample by default and its directory its class."""
    extra: str | None = None
    """The optional dependency group that has the format's library."""

    @property
    def is_media(self) -> bool:
        return self.is_image or self.media_feature is not None

    @property
    def default_feature_name(self) -> str:
        """The name of the array in an input that is one array."""
        return self.media_feature or ("image" if self.is_image else "data")

    def has_suffix(self, path: str) -> bool:
        return path.lower().endswith(self.suffixes)

    @functools.cached_property
    def match_header(self) -> Callable[[bytes], object]:
        if self.header_pattern:
            return re.compile(self.header_pattern, re.DOTALL).match
        return lambda header: header.startswith(self.signatures)

    @functools.cached_property
    def opener(self) -> InputFormat:
        opener = self.open_tree
        return pkgutil.resolve_name(opener) if isinstance(opener, str) else opener
