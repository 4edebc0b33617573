"""Compares the structure of small HDF5 files without the library, which takes 0.5 ms to open one.

It reads only the original file format, which is the default. It interprets nothing but addresses:
the caller has HDF5 describe one file, and reuses that for all files with the same fingerprint.
"""

import struct
from typing import NamedTuple

from shardmill.input_formats.base import HDF5_SIGNATURE

_SUPERBLOCK = struct.Struct("<8sB4xBB9xQ8xQq8xQ")
_OBJECT_HEADER = struct.Struct("<B3xII4x")
_MESSAGE = struct.Struct("<HHB3x")
_TREE_NODE = struct.Struct("<4sBBH16x")
_SYMBOL_NODE = struct.Struct("<5sxH")
_SYMBOL = struct.Struct("<QQ24x")
_HEAP = struct.Struct("<5s19xQ")
_ADDRESS, _ADDRESS_PAIR = struct.Struct("<Q"), struct.Struct("<QQ")
_CHUNK_KEY = struct.Struct("<II")

_LAYOUT, _ATTRIBUTE, _CONTINUATION, _SYMBOL_TABLE = 0x08, 0x0C, 0x10, 0x11
_IGNORED_MESSAGES = frozenset([0x00, 0x12])
"""Padding and the modification time."""
_SELF_CONTAINED_MESSAGES = frozenset([0x01, 0x03, 0x04, 0x05, 0x0B])
"""The dataspace, the datatype, two forms of the fill value, and the filters."""
_INLINE_TYPE_CLASSES = 0, 1, 3
"""Integers, floats and strings of fixed length."""
_SHARED_FLAG = 0x02
_CONTIGUOUS, _CHUNKED = b"\x03\x01", b"\x03\x02"


class Fingerprint(NamedTuple):
    metadata: tuple[bytes, ...]
    """The names and header messages of all objects, without addresses and compressed sizes."""
    extents: list[tuple[int, int]]
    """The offset and stored size of each dataset."""


def compute_fingerprint(content: bytes) -> Fingerprint | None:
    """None unless `content` is a plain tree of datasets that are contiguous or one chunk."""
    try:
        *header, end, driver, root = _SUPERBLOCK.unpack_from(content)
        _require(header == [HDF5_SIGNATURE, 0, 8, 8, 0] and end <= len(content) and driver == -1)
        parser = _Parser(content)
        parser.parse_object(root)
        _require(all(offset + size <= end for offset, size in parser.extents))
    except (ValueError, IndexError, OverflowError, RecursionError, struct.error):
        return None
    return Fingerprint(tuple(parser.metadata), parser.extents)


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


class _Parser:
    def __init__(self, content: bytes) -> None:
        self._content, self._visited = content, set[int]()
        self.metadata: list[bytes] = []
        self.extents: list[tuple[int, int]] = []

    def parse_object(self, address: int) -> None:
        content, metadata = self._content, self.metadata
        version, link_count, size = _OBJECT_HEADER.unpack_from(content, address)
        _require(version == link_count == 1)
        blocks = [(address + _OBJECT_HEADER.size, size)]
        for offset, size in blocks:
            _require(offset not in self._visited)
            self._visited.add(offset)
            end = offset + size
            while offset < end:
                kind, size, flags = _MESSAGE.unpack_from(content, offset)
                start = offset + _MESSAGE.size
                offset = start + size
                if kind in _IGNORED_MESSAGES:
                    continue
                if flags & _SHARED_FLAG or offset > end:
                    raise ValueError
                if kind in _SELF_CONTAINED_MESSAGES or (
                    kind == _ATTRIBUTE and self._is_inline_attribute(start)
                ):
                    metadata.append(content[start - _MESSAGE.size : offset])
                elif kind == _LAYOUT:
                    self._parse_layout(content[start:offset])
                elif kind == _CONTINUATION:
                    blocks.append(_ADDRESS_PAIR.unpack_from(content, start))
                else:
                    _require(kind == _SYMBOL_TABLE)
                    self._parse_members(*_ADDRESS_PAIR.unpack_from(content, start))
        metadata.append(b"")  # Ends the object.

    def _is_inline_attribute(self, offset: int) -> bool:
        version, name_size = struct.unpack_from("<BxH", self._content, offset)
        type_class = self._content[offset + 8 + -(-name_size // 8) * 8] & 0x0F
        return version == 1 and type_class in _INLINE_TYPE_CLASSES

    def _parse_layout(self, message: bytes) -> None:
        if message.startswith(_CONTIGUOUS):
            self.extents.append(_ADDRESS_PAIR.unpack_from(message, 2))
            self.metadata.append(message[:2] + message[10:])
            return
        content, (node,) = self._content, _ADDRESS.unpack_from(message, 3)
        is_one_chunk = _TREE_NODE.unpack_from(content, node) == (b"TREE", 1, 0, 1)
        size, filter_mask = _CHUNK_KEY.unpack_from(content, node + _TREE_NODE.size)
        key_end = node + _TREE_NODE.size + _CHUNK_KEY.size
        *corner, offset = struct.unpack_from(f"<{message[2] + 1}Q", content, key_end)
        _require(message.startswith(_CHUNKED) and is_one_chunk and not (filter_mask or any(corner)))
        self.extents.append((offset, size))
        self.metadata.append(message[:3] + message[11:])

    def _parse_members(self, tree: int, heap: int) -> None:
        content = self._content
        signature, names = _HEAP.unpack_from(content, heap)
        *header, node_count = _TREE_NODE.unpack_from(content, tree)
        _require(signature == b"HEAP\0" and header == [b"TREE", 0, 0])
        for index in range(node_count):
            _, node = _ADDRESS_PAIR.unpack_from(content, tree + _TREE_NODE.size + 16 * index)
            signature, count = _SYMBOL_NODE.unpack_from(content, node)
            _require(signature == b"SNOD\1")
            start = node + _SYMBOL_NODE.size
            for name, address in _SYMBOL.iter_unpack(content[start : start + count * _SYMBOL.size]):
                self.metadata.append(content[names + name : content.index(0, names + name) + 1])
                self.parse_object(address)
