"""The interface of an output format, and the registry of its implementations."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, BinaryIO, ClassVar, Literal, Protocol

import pydantic

from shardmill.core.batch import Batch
from shardmill.core.columns import Columns
from shardmill.core.features import Encoding, Feature
from shardmill.core.registry import Registry, get_recorded_name
from shardmill.output_formats.tfrecord import blocks
from shardmill.output_formats.tfrecord.blocks import Block, BlockTable, Compression
from shardmill.output_formats.tfrecord.framing import Records

__all__ = ["SINKS", "Block", "BlockTable", "BlockWriter", "Codec", "Features", "Records", "Sink"]

SINKS: Registry[type["Sink"]] = Registry(
    "shardmill.sinks",
    {
        "tfrecord": "shardmill.output_formats.examples:ExampleSink",
        "parquet": "shardmill.output_formats.parquet.sink:ParquetSink",
    },
)

Features = Mapping[str, Feature]
Codec = Compression | Literal["zstd"]


class BlockWriter(Protocol):
    """Writes one shard sequentially. The engine opens, checksums and closes the file."""

    def write_block(self, block: Block) -> None: ...

    def write_trailer(self) -> BlockTable:
        """Completes the file and returns the location of each block, for the shard's index."""


class Sink(pydantic.BaseModel, frozen=True, extra="forbid"):
    """An output format. The fields of a subclass are its options, which the manifest records.

    Only `encode_batch` is required: by default a shard is the concatenated records in one GZIP
    member. A format with its own compression and footer also overrides `compress_batch`,
    `open_writer` and `file_suffix`.
    """

    uses_schema: ClassVar[bool] = True
    """If False, batches arrive as the source made them, `features` is not enforced or recorded,
    and shards are sized by `Partition.nbytes`."""
    is_columnar: ClassVar[bool] = False
    """If True, samples that are not spilled go to `compress_columns` without becoming records."""

    # `compile_recipe` copies these three from the recipe keys of the same names.
    encodings: Mapping[str, Encoding] = pydantic.Field(default={}, exclude=True)
    compression: Compression = pydantic.Field(default="gzip", exclude=True)
    compression_level: int | None = pydantic.Field(default=None, exclude=True)

    manifest_fields: dict[str, Any] = pydantic.Field(default={}, exclude=True)
    """Keys of the manifest, and of its `recipe`, that describe records copied from elsewhere."""

    @property
    def file_format(self) -> str:
        """The manifest's `file_format`. Readers expect framed records if it is `tfrecord`."""
        return get_recorded_name(SINKS, self)

    @property
    def file_suffix(self) -> str:
        """The end of a shard's name, unless the recipe has a `name_template`."""
        return f".{self.file_format}{'.gz' if self.compression == 'gzip' else ''}"

    @property
    def codec(self) -> Codec:
        """The manifest's `compression`."""
        return self.compression

    @abstractmethod
    def encode_batch(self, batch: Batch, features: Features) -> Records:
        """One record for each sample. Runs on any worker, and the engine may reorder the records."""

    def canonicalize_records(self, records: Records, features: Features) -> Records:
        """Equal bytes for equal samples. Override it if a record's bytes depend on its batch."""
        return records

    def compress_batch(self, records: Records, features: Features) -> list[Block]:
        """Divides consecutive records of a shard into blocks. Runs on any worker."""
        return blocks.compress_records(records, self.compression, self.compression_level)

    def compress_columns(self, columns: Columns, features: Features) -> list[Block]:
        """Like `compress_batch`, for samples. Required if `is_columnar` is True."""
        raise NotImplementedError

    def open_writer(self, file: BinaryIO, features: Features) -> BlockWriter:
        """Starts a shard in `file`, which supports `write` and `tell` but not `seek`."""
        return blocks.ShardWriter(file, self.compression)

    def open_reader(self, path: str, features: Features) -> Iterator[Columns] | None:
        """The samples of the shard at `path`, in batches, or None for a write-only format."""
        return None

    def build_side_files(self, shard_names: Mapping[str, Sequence[str]]) -> dict[str, bytes]:
        """Files that describe the shards of each split, by name. An append replaces them."""
        return {}


def parse_sink(value: Any) -> Any:
    """Creates the sink that a recipe gives as `name` or `{name: options}`."""
    entry = {value: {}} if isinstance(value, str) else value
    if not isinstance(entry, Mapping):
        return value
    if len(entry) != 1 or next(iter(entry)) not in SINKS:
        raise ValueError(f"expected an installed output format ({', '.join(sorted(SINKS))})")
    ((name, options),) = entry.items()
    return SINKS[name].model_validate(options or {})
