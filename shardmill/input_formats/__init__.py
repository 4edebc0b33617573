"""Input formats, which present a file or a directory as a tree of arrays. See docs/extending.md."""

from shardmill.input_formats.base import ArrayTree, LazyArray, Region
from shardmill.input_formats.registry import is_documentation_file, open_array_tree
from shardmill.input_formats.spec import FormatSpec, InputFormat
from shardmill.input_formats.trees import InputHandle, MappingTree, SingleArrayTree

__all__ = [
    "ArrayTree",
    "FormatSpec",
    "InputFormat",
    "InputHandle",
    "LazyArray",
    "MappingTree",
    "Region",
    "SingleArrayTree",
    "is_documentation_file",
    "open_array_tree",
]
