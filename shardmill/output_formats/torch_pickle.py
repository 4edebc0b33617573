"""Writes what `torch.save` would for a list of tuples, one tuple at a time and without torch.

Numpy arrays use torch's sequential container, which loads from a gzip stream without seeking: three
small pickles, the object's pickle and an empty list of storage keys. Tensors use its ZIP container,
the only one that torch 2.16 loads with `weights_only=True`: an entry per storage, then the pickle.
"""

import hashlib
import itertools
import math
import pickle
import struct
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO, ClassVar, NamedTuple, override

import numpy as np

from shardmill.core.batch import Batch
from shardmill.output_formats import zip_stream
from shardmill.output_formats.base import SINKS, Block, BlockTable, Features, Records, Sink
from shardmill.output_formats.tfrecord.blocks import ShardWriter, compress_records
from shardmill.output_formats.tfrecord.byte_ranges import as_bytes

_TYPE_SIZES = {"short": 2, "int": 4, "long": 4}
_SYSTEM = {"protocol_version": 1001, "little_endian": True, "type_sizes": _TYPE_SIZES}
_PREAMBLE = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, _SYSTEM))
_STORAGES = {"uint8": "ByteStorage", "float32": "FloatStorage"}
_STORAGE_KEY_LENGTH = 21
"""Makes each ZIP header 64 bytes long, so that storages stay aligned for `mmap=True`."""


class Member(NamedTuple):
    """One feature, as a member of each tuple."""

    feature: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def stored_dtype(self) -> np.dtype[np.generic]:
        return np.dtype(self.dtype).newbyteorder("<")


@SINKS.register("torch_pickle")
class TorchPickleSink(Sink, frozen=True):
    """Numpy arrays are stored inside the pickle. Tensors are only described there, and precede it."""

    uses_schema: ClassVar[bool] = False

    members: tuple[Member, ...]
    tensors: bool = False

    @property
    @override
    def file_format(self) -> str:
        return "torch"

    @override
    def encode_batch(self, batch: Batch, features: Features) -> Records:
        count = len(batch)
        pieces = [as_bytes(b"" if self.tensors else pickle.MARK)]
        for member in self.members:
            values = np.ascontiguousarray(batch.arrays[member.feature], member.stored_dtype)
            contents = values.reshape(count, -1).view(np.uint8)
            if self.tensors:
                names = (_get_storage_name(str(batch.keys[i]), member) for i in range(count))
                headers = b"".join(map(zip_stream.create_local_header, names, contents))
                pieces += [as_bytes(headers).reshape(count, -1), contents]
            else:
                prefix, suffix = _encode_array_affixes(member)
                pieces += [as_bytes(prefix), contents, as_bytes(suffix)]
        pieces.append(as_bytes(b"" if self.tensors else pickle.TUPLE + pickle.APPEND))
        rows = np.hstack([np.broadcast_to(piece, (count, piece.shape[-1])) for piece in pieces])
        return Records(rows.reshape(-1), np.arange(1, count + 1) * rows.shape[1])

    @override
    def compress_batch(self, records: Records, features: Features) -> list[Block]:
        blocks = super().compress_batch(records, features)
        if self.tensors and blocks:
            headers = list(zip_stream.iter_local_headers(records.data.data))
            blocks[0] = blocks[0]._replace(metadata=headers)
        return blocks

    @override
    def open_writer(self, file: BinaryIO, features: Features) -> ShardWriter:
        return _TorchWriter(file, self)


class _TorchWriter(ShardWriter):
    def __init__(self, file: BinaryIO, sink: TorchPickleSink) -> None:
        super().__init__(file, sink.compression)
        self._sink = sink
        self._zip_headers: list[bytes] = []
        if not sink.tensors:
            self._write_bytes(_PREAMBLE + pickle.PROTO + bytes([3]) + pickle.EMPTY_LIST)

    @override
    def write_block(self, block: Block) -> None:
        self._zip_headers += block.metadata or ()
        super().write_block(block)

    @override
    def write_trailer(self) -> BlockTable:
        if self._sink.tensors:
            self._write_bytes(_encode_zip_footer(self._sink.members, self._zip_headers))
        else:
            self._write_bytes(pickle.STOP + pickle.dumps([], 2))
        return super().write_trailer()

    def _write_bytes(self, data: bytes) -> None:
        """Writes `data` as a block that holds no record."""
        compression, level = self._sink.compression, self._sink.compression_level
        (block,) = compress_records(Records.from_bytes([data]), compression, level)
        self.write_block(block._replace(records=0))


def _get_storage_name(sample_key: str, member: Member) -> str:
    """Derived from `sample_key`, since a sample's index in its shard is unknown while encoding."""
    key = hashlib.sha256(repr((sample_key, member.feature)).encode()).hexdigest()
    return f"archive/data/{key[:_STORAGE_KEY_LENGTH]}"


def _encode_zip_footer(members: Sequence[Member], entries: Sequence[bytes]) -> bytes:
    """The pickle and the central directory, given the local header of every storage."""
    keys = (entry[-_STORAGE_KEY_LENGTH:].decode() for entry in entries)  # A header ends in a name.
    rows = itertools.batched(keys, len(members), strict=True)
    tuples = (_pickle_value(map(_pickle_tensor, members, row)) for row in rows)
    items = b"".join(item + pickle.APPEND for item in tuples)
    # In the order that torch reads them: each backward seek restarts a gzip stream.
    files = {
        "archive/version": b"3\n",
        "archive/byteorder": b"little",
        "archive/data.pkl": pickle.PROTO + bytes([2]) + pickle.EMPTY_LIST + items + pickle.STOP,
    }
    headers = list(itertools.starmap(zip_stream.create_local_header, files.items()))
    metadata = b"".join(itertools.chain(*zip(headers, files.values(), strict=True)))
    return metadata + zip_stream.create_central_directory([*entries, *headers])


def _encode_array_affixes(member: Member) -> tuple[bytes, bytes]:
    """The pickle opcodes before and after the data of a numpy array."""
    size, dtype = math.prod(member.shape), member.stored_dtype
    # ndarray(shape, dtype, bytearray(data)) is writable, and the same in numpy 1 and 2.
    arguments = pickle.MARK + _pickle_value(member.shape) + _pickle_value(dtype.str)
    array = _pickle_global("numpy", "ndarray") + arguments
    data = pickle.BINBYTES + struct.pack("<I", size * dtype.itemsize)
    suffix = pickle.TUPLE1 + pickle.REDUCE + pickle.TUPLE + pickle.REDUCE
    return array + _pickle_global("builtins", "bytearray") + data, suffix


def _pickle_tensor(member: Member, key: str) -> bytes:
    shape, storage_type = member.shape, _pickle_global("torch", _STORAGES[member.dtype])
    storage = _pickle_value(("storage", storage_type, key, "cpu", math.prod(shape)))
    strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    no_hooks = _pickle_global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = storage + pickle.BINPERSID, 0, shape, strides, pickle.NEWFALSE, no_hooks
    function = _pickle_global("torch._utils", "_rebuild_tensor_v2")
    return function + _pickle_value(arguments) + pickle.REDUCE


def _pickle_global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _pickle_value(value: str | int | bytes | Iterable[Any]) -> bytes:
    """The opcodes of a string, an integer or a tuple of those. `bytes` are opcodes already."""
    if isinstance(value, bytes):
        return value
    if isinstance(value, str):
        return pickle.BINUNICODE + struct.pack("<I", len(value.encode())) + value.encode()
    if isinstance(value, int):
        return pickle.BININT + struct.pack("<i", value)
    return pickle.MARK + b"".join(map(_pickle_value, value)) + pickle.TUPLE
