"""Fuzzed bytes as edits to a valid file, since random bytes never get past a checksum."""

import struct
from collections.abc import Sequence

EDIT = struct.Struct("<HBB")
"""An offset, an action and a byte."""
FLIP, SET, INSERT, DELETE, CUT = range(5)


def edited(original: bytes, script: bytes, locations: Sequence[int] | None = None) -> bytes:
    """Given `locations`, only those bytes change and nothing moves."""
    data = bytearray(original)
    for position, action, byte in EDIT.iter_unpack(script[: len(script) // EDIT.size * EDIT.size]):
        if not data:
            break
        offset = locations[position % len(locations)] if locations else position % len(data)
        action %= INSERT if locations else CUT + 1
        if action == FLIP:
            data[offset] ^= 1 << byte % 8
        elif action == SET:
            data[offset] = byte
        elif action == INSERT:
            data.insert(offset, byte)
        else:
            del data[offset : offset + byte + 1 if action == DELETE else None]
    return bytes(data)
