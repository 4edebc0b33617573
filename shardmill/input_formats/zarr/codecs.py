"""The metadata and codecs of a Zarr array. This is the only module that imports zarr."""

import math
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np
from zarr.buffer import default_buffer_prototype
from zarr.codecs import ShardingCodec
from zarr.codecs._v2 import V2Codec
from zarr.core.array import parse_array_metadata
from zarr.core.array_spec import ArrayConfig, ArraySpec
from zarr.core.chunk_utils import ChunkTransform, evolve_codecs, fill_value_or_default
from zarr.dtype import UInt64

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import Shape, create_pickle_error, create_unsupported_error
from shardmill.input_formats.contiguous import Buffer

_PROTOTYPE = default_buffer_prototype()


class CodecChain:
    """Decodes chunks of one shape on the calling thread."""

    def __init__(
        self, codecs: Iterable[Any], shape: Shape, dtype: Any, fill_value: Any, order: Any = "C"
    ) -> None:
        config = ArrayConfig.from_dict({"order": order})
        self._spec = ArraySpec(shape, dtype, fill_value, config, _PROTOTYPE)
        self._transform = ChunkTransform(codecs=evolve_codecs(codecs, self._spec))
        self.shape, self.fill_value = shape, fill_value_or_default(self._spec)

    def decode_chunk(self, data: Buffer) -> Array:
        encoded = _PROTOTYPE.buffer.from_array_like(np.frombuffer(data, np.uint8))
        return self._transform.decode_chunk(encoded, self._spec).as_numpy_array()

    def get_encoded_size(self, nbytes: int) -> int:
        return self._transform.compute_encoded_size(nbytes, self._spec)


class ArrayMetadata:
    """A parsed `.zarray` or `zarr.json` document. A chunk is the smallest unit that decodes."""

    def __init__(self, path: str, document: dict[str, Any]) -> None:
        self.codec_names = tuple(_list_codec_names(document))
        metadata = _parse_document(path, document, self.codec_names)
        self.shape: Shape = metadata.shape
        self.dtype: np.dtype[Any] = metadata.dtype.to_native_dtype()
        self.declared_fill_value, self.get_key = metadata.fill_value, metadata.encode_chunk_key
        self.index_codecs: CodecChain | None = None
        """Set for a sharded array."""
        self.is_index_first = False
        order = getattr(metadata, "order", "C")
        codecs: Any
        if metadata.zarr_format == 2:
            codecs, chunk_shape = [V2Codec(metadata.filters, metadata.compressor)], metadata.chunks
        else:
            codecs, chunk_shape = metadata.codecs, metadata.chunk_grid.chunk_shape
        self.key_shape: Shape = chunk_shape
        """The shape of the chunk or shard that one key holds."""
        if len(codecs) == 1 and isinstance(sharding := codecs[0], ShardingCodec):
            codecs, chunk_shape = sharding.codecs, sharding.chunk_shape
            index_shape = (*np.floor_divide(self.key_shape, chunk_shape).tolist(), 2)
            index_dtype = UInt64(endianness="little")
            self.index_codecs = CodecChain(sharding.index_codecs, index_shape, index_dtype, 0)
            self.index_bytes = self.index_codecs.get_encoded_size(8 * math.prod(index_shape))
            self.is_index_first = sharding.index_location == "start"
        self.codecs = CodecChain(codecs, chunk_shape, metadata.dtype, metadata.fill_value, order)


def _list_codec_names(document: dict[str, Any]) -> Iterable[str]:
    for codec in [*(document.get("filters") or ()), document.get("compressor")]:
        if codec:
            yield codec["id"]
    for codec in document.get("codecs", ()):
        if isinstance(codec, str):
            yield codec
        else:
            yield codec["name"]
            yield from _list_codec_names(codec.get("configuration") or {})


def _parse_document(path: str, document: dict[str, Any], codec_names: tuple[str, ...]) -> Any:
    if any("pickle" in name for name in codec_names):
        raise create_pickle_error(path)
    if any(name.startswith("imagecodecs_") for name in codec_names):
        from imagecodecs.numcodecs import register_codecs

        register_codecs(verbose=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # They advise the writer of an array.
            return parse_array_metadata(document)
    except (ValueError, KeyError) as error:
        if type(error).__name__ == "UnknownCodecError" or "Unknown codec" in str(error):
            detail = f"'{path}' needs a codec that is not installed: {error}."
            raise Invalid(RejectionReason.UNAVAILABLE_FILTER, detail) from None
        if "data type" in str(error).lower() or "rectilinear" in str(error).lower():
            raise create_unsupported_error(f"zarr cannot read '{path}': {error}") from None
        raise
