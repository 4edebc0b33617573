"""Encodes an uncompressed ZIP64 archive sequentially, with bytes that depend only on its entries."""

import struct
from collections.abc import Buffer, Iterable, Iterator

from isal import isal_zlib

_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_ZIP64_VERSION = 45
_DOS_DATE = 1 << 5 | 1
"""1980-01-01, the earliest date that the format can store."""
_MAX_UINT16, _MAX_UINT32 = 0xFFFF, 0xFFFFFFFF


def create_local_header(name: str, content: Buffer) -> bytes:
    """The bytes that precede `content`, which must be below 4 GiB. `name` must be ASCII."""
    view = memoryview(content)
    fields = _ZIP64_VERSION, 0, 0, 0, _DOS_DATE, isal_zlib.crc32(view), view.nbytes, view.nbytes
    return _LOCAL_HEADER.pack(b"PK\3\4", *fields, len(name), 0) + name.encode("ascii")


def iter_local_headers(entries: Buffer) -> Iterator[bytes]:
    """The header of each entry in `entries`, a concatenation of headers and their contents."""
    view, offset = memoryview(entries), 0
    while offset < view.nbytes:
        *_, size, name_length, _ = _LOCAL_HEADER.unpack_from(view, offset)
        content_offset = offset + _LOCAL_HEADER.size + name_length
        yield bytes(view[offset:content_offset])
        offset = content_offset + size


def create_central_directory(local_headers: Iterable[bytes]) -> bytes:
    """The end of an archive whose entries have `local_headers` and are contiguous from offset 0."""
    records, offset = [], 0
    for header in local_headers:
        _, *fields, size, name_length, _ = _LOCAL_HEADER.unpack_from(header)
        # Every offset is in the ZIP64 extra field, so archives over 4 GiB need no other code path.
        extra = struct.pack("<2HQ", 1, 8, offset)
        fields += [size, name_length, len(extra), 0, 0, 0, 0, _MAX_UINT32]
        record = struct.pack("<4s6H3I5H2I", b"PK\1\2", _ZIP64_VERSION, *fields)
        records.append(record + header[_LOCAL_HEADER.size :] + extra)
        offset += len(header) + size
    directory, count = b"".join(records), len(records)
    versions, extent = (_ZIP64_VERSION, _ZIP64_VERSION), (len(directory), offset)
    zip64_end = struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *versions, 0, 0, count, count, *extent)
    locator = struct.pack("<4sIQI", b"PK\6\7", 0, offset + len(directory), 1)
    limits = _MAX_UINT16, _MAX_UINT16, _MAX_UINT32, _MAX_UINT32
    return directory + zip64_end + locator + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, *limits, 0)
