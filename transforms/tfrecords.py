"""Encoding and writing, for pipelines of your own."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import apache_beam as beam
from apache_beam.io import tfrecordio
from apache_beam.io.filesystem import CompressionTypes
from apache_beam.io.filesystems import FileSystems
from apache_beam.typehints.batch import BatchConverter

from shardmill.core.batch import Batch
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Encoding, Field
from shardmill.core.rejection_reason import RejectionReason
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.schema import Fields, build_features, find_schema_mismatch, get_batch_schema
from shardmill.output_formats.tfrecord.blocks import Compression, ShardWriter, compress_records
from shardmill.output_formats.tfrecord.framing import Records, frame_payloads
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.loading import coerce_recipe
from shardmill.transforms.samples import drop_empty_batches

_BUFFER_BYTES = 2 << 20
_SUPPORTED_COMPRESSIONS: dict[str, Compression] = {
    CompressionTypes.GZIP: "gzip",
    CompressionTypes.UNCOMPRESSED: "none",
}


class EncodeExamples(beam.PTransform):
    """From `Batch`es to serialised `tf.train.Example`s, one element a sample.

    Records carry `NAME/shape` for the features that are named as `varying`. Any other difference
    in dtypes or shapes fails the pipeline.
    """

    def __init__(
        self, encodings: Mapping[str, Encoding] | None = None, varying: Collection[str] = ()
    ) -> None:
        super().__init__()
        self._job = compile_recipe(coerce_recipe({"encodings": encodings or {}}))
        self._varying = {varying} if isinstance(varying, str) else set(varying)

    def expand(self, batches: beam.PCollection) -> beam.PCollection:
        batches = drop_empty_batches(batches)
        # A branch and no side input, which would hold all batches back until the last was seen.
        get_schema = beam.Map(lambda b, names: (b.keys[0], _get_fields(b, names)), self._varying)
        schemas = batches | "GetSchemas" >> get_schema
        _ = schemas | "Validate" >> beam.CombineGlobally(_validate_schemas).without_defaults()
        return batches | "Encode" >> beam.ParDo(_EncodeFn(self._job, self._varying))


class _RecordsConverter(BatchConverter):
    """Makes `Records` a batch type of Beam, whose elements are the payloads."""

    @staticmethod
    @BatchConverter.register(name="shardmill")  # type: ignore[untyped-decorator]
    def from_typehints(element_type: Any, batch_type: Any) -> Any:
        return _RecordsConverter(batch_type, element_type) if batch_type is Records else None

    def produce_batch(self, elements: list[bytes]) -> Records:
        return frame_payloads(elements)

    def explode_batch(self, batch: Records) -> list[bytes]:
        return batch.get_payloads()

    def get_length(self, batch: Records) -> int:
        return len(batch)

    def estimate_byte_size(self, batch: Records) -> int:
        return batch.data.nbytes


class _EncodeFn(beam.DoFn):
    """Beam divides the `Records` into elements, unless the consumer is `_PackFn`."""

    def __init__(self, job: JobSpec, varying: set[str]) -> None:
        self._job, self._varying = job, varying

    @beam.DoFn.yields_batches  # type: ignore[untyped-decorator]
    def process(self, batch: Batch) -> Iterator[Records]:
        features = build_features(self._job, _get_fields(batch, self._varying))
        yield self._job.sink.encode_batch(batch, features)

    def infer_output_type(self, input_type: Any) -> type:
        return bytes


def _validate_schemas(keyed_schemas: Iterable[Any]) -> Any:
    """Records store no dtypes or shapes, so all batches must have one schema."""
    first = None
    for key, fields in filter(None, keyed_schemas):
        first = first or (key, fields)
        if mismatch := find_schema_mismatch(fields, first[1], first[0]):
            is_shape = mismatch.reason == RejectionReason.WRONG_SHAPE
            hint = " If that is meant, name it as `varying`." if is_shape else ""
            raise ShardmillError(f"{key}: {mismatch.detail}.{hint}")
    return first


def _get_fields(batch: Batch, varying: set[str]) -> Fields:
    fields = get_batch_schema(batch)
    for name, field in fields.items():
        if name in varying:
            fields[name] = Field(field.dtype, (None,) * len(field.shape))
        elif field.varies:
            raise ShardmillError(
                f"{batch.keys[0]}: '{name}' varies in shape. Pass varying=['{name}'] to EncodeExamples."
            )
    return fields


class WriteToTFRecord(beam.io.WriteToTFRecord):
    """Beam's transform with the same arguments, on our framing and compressor.

    From records to the paths of the files. As with Beam's, a retry leaves no partial file.
    """

    _sink: Any

    def __init__(self, *args: Any, compression_level: int | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        level = coerce_recipe({"compression_level": compression_level}).compression_level
        self._sink = _FastSink(self._sink, level)

    def expand(self, records: beam.PCollection) -> Any:
        sink, producer = self._sink, getattr(records.producer, "transform", None)
        is_batched = isinstance(getattr(producer, "fn", None), _EncodeFn) and records.is_bounded
        counts_records = sink.num_shards or sink.max_records_per_shard or sink.max_bytes_per_shard
        if is_batched and not counts_records and type(sink.coder) is beam.coders.BytesCoder:
            records |= "Pack" >> beam.ParDo(_PackFn())
        return super().expand(records)


class _PackFn(beam.DoFn):
    """Makes one element of many records, since Beam's write path takes microseconds for each."""

    @beam.DoFn.yields_elements  # type: ignore[untyped-decorator]
    def process_batch(self, records: Records) -> Iterator[Any]:
        yield records


class _FastSink(tfrecordio._TFRecordSink):
    def __init__(self, beam_sink: Any, level: int | None) -> None:
        self.__dict__.update(vars(beam_sink))
        self._level = level

    def open(self, temp_path: str) -> Any:
        compression_type = self.compression_type
        if compression_type == CompressionTypes.AUTO:
            compression_type = CompressionTypes.detect_compression_type(temp_path)
        if compression_type not in _SUPPORTED_COMPRESSIONS:
            return super().open(temp_path)
        file = FileSystems.create(temp_path, self.mime_type, CompressionTypes.UNCOMPRESSED)
        return _RecordFile(file, _SUPPORTED_COMPRESSIONS[compression_type], self._level)

    def write_record(self, file_handle: Any, value: Any) -> None:
        if not isinstance(value, Records):
            super().write_record(file_handle, value)
        elif isinstance(file_handle, _RecordFile) and value.data.nbytes >= _BUFFER_BYTES // 8:
            file_handle.add_records(value)
        else:
            for payload in value.get_payloads():
                super().write_record(file_handle, payload)

    def write_encoded_record(self, file_handle: Any, value: bytes) -> None:
        if isinstance(file_handle, _RecordFile):
            file_handle.add_payload(value)
        else:
            super().write_encoded_record(file_handle, value)


class _RecordFile:
    def __init__(self, file: Any, compression: Compression, level: int | None) -> None:
        self._file, self._writer = file, ShardWriter(file, compression)
        self._compression, self._level = compression, level
        self._buffer: list[bytes] = []
        self._nbytes = 0
        self._executor = ThreadPoolExecutor(1)
        self._pending_write: Future[None] = self._executor.submit(lambda: None)

    def add_records(self, records: Records) -> None:
        self._flush_buffer()
        self._submit_records(records)

    def add_payload(self, payload: bytes) -> None:
        self._buffer.append(payload)
        self._nbytes += len(payload) + 1
        if self._nbytes >= _BUFFER_BYTES:
            self._flush_buffer()

    def _flush_buffer(self) -> None:
        if self._buffer:
            self._submit_records(frame_payloads(self._buffer))
        self._buffer, self._nbytes = [], 0

    def _submit_records(self, records: Records) -> None:
        """Compresses on a thread, while the pipeline reads and encodes the next records."""
        self._pending_write.result()
        self._pending_write = self._executor.submit(self._write_records, records)

    def _write_records(self, records: Records) -> None:
        for block in compress_records(records, self._compression, self._level):
            self._writer.write_block(block)

    def close(self) -> None:
        self._flush_buffer()
        self._executor.shutdown()
        self._pending_write.result()
        self._writer.write_trailer()
        self._file.close()
