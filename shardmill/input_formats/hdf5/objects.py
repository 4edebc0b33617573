"""The names, links and attributes of open HDF5 objects, through h5py's low-level API."""

import math
import re
from typing import Any

import numpy as np
from h5py import h5, h5a, h5g, h5l, h5t

from shardmill.core.features import Array
from shardmill.input_formats.base import Shape

_ESCAPE = re.compile(rb"\\x([89a-f][0-9a-f])")


def decode_name(name: bytes) -> str:
    """Bytes that are not UTF-8 are escaped, since a name goes into records and JSON."""
    return name.decode("utf-8", "backslashreplace")


def encode_name(name: str) -> bytes:
    encoded = name.encode("utf-8", "surrogateescape")
    return _ESCAPE.sub(lambda m: bytes([int(m[1], 16)]), encoded) if "\\" in name else encoded


def list_links(group: Any) -> dict[bytes, tuple[int, int]]:
    """The type of each link and, for a hard one, the address of its object's header."""
    links: dict[bytes, tuple[int, int]] = {}

    def record_link(name: bytes, link: Any) -> None:
        links[name] = link.type, link.u

    group.links.iterate(record_link, info=True, order=h5.ITER_NATIVE)
    return links


def has_several_names(object_id: Any) -> bool:
    # `h5o.get_info` would traverse the whole index of a chunked dataset or a group.
    return bool(h5g.get_objinfo(object_id).nlink > 1)


def get_header_address(object_id: Any) -> int:
    return int(h5g.get_objinfo(object_id).objno[0])


def list_paths(root: Any) -> dict[int, str]:
    """One path of hard links for the header address of each object."""
    paths: dict[int, str] = {}

    def record_link(name: bytes, link: Any) -> None:
        if link.type == h5l.TYPE_HARD:
            paths.setdefault(link.u, decode_name(name))

    root.links.visit(record_link, info=True)
    return paths


def convert_values(data: bytes, source_type: Any, shape: Shape, dtype: np.dtype[Any]) -> Array:
    """Converts elements of the HDF5 type `source_type` to `dtype`, as reading a dataset would."""
    count = math.prod(shape)
    buffer = np.zeros(max(len(data), count * dtype.itemsize), np.uint8)
    buffer[: len(data)] = np.frombuffer(data, np.uint8)
    h5t.convert(source_type, h5t.py_create(dtype), count, buffer, np.zeros_like(buffer))
    return np.ndarray(shape + dtype.shape, dtype.base, buffer)


def list_attribute_names(object_id: Any) -> list[str]:
    names: list[bytes] = []
    if h5a.get_num_attrs(object_id):
        h5a.iterate(object_id, names.append)
    return [decode_name(name) for name in names]


def read_attribute(object_id: Any, name: str) -> Array:
    attribute = h5a.open(object_id, encode_name(name))
    dtype, shape = attribute.dtype, attribute.shape
    if shape is None:  # HDF5's null value, which is how some writers store an empty string.
        return np.array(b"", object) if dtype.kind in "SO" else np.empty(0, dtype)
    values = np.zeros(shape, dtype)
    attribute.read(values, h5t.py_create(dtype))
    return values
