"""Writes a directory that `tfds.builder_from_directory` opens. TFDS itself is not needed for that."""

import json
import posixpath
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from shardmill.core.columns import map_arrays
from shardmill.core.errors import UsageError
from shardmill.core.features import STRING, Feature, Field, get_shape_feature_name
from shardmill.core.parallel import count_usable_cores, map_in_order
from shardmill.core.task_context import TaskContext
from shardmill.dataset.column_reader import open_shard
from shardmill.dataset.shard_reader import ShardReader
from shardmill.export.directories import load_manifest_with_features, prepare_empty_directory
from shardmill.output_formats.tfrecord.encode import encode_examples
from shardmill.output_formats.tfrecord.framing import Records
from shardmill.output_formats.tfrecord.parse import parse_examples

_FEATURES_MODULE = "tensorflow_datasets.core.features"


def export_tfds(directory: str, output: str, context: TaskContext) -> dict[str, str]:
    """Copies a dataset, uncompressed. Returns the name that TFDS knows each split by."""
    manifest = load_manifest_with_features(directory)
    features = {name: _to_tfds_feature(name, field) for name, field in manifest.features.items()}
    name = re.sub(r"^(?![a-z])", "dataset_", _to_identifier(posixpath.basename(directory).lower()))
    names = {s: "all_records" if s.lower() == "all" else _to_identifier(s) for s in manifest.splits}
    if len(set(names.values())) < len(names):
        raise UsageError(
            f"TFDS cannot tell the splits {', '.join(names)} apart: its split names hold only "
            "ASCII letters, digits and _. Convert again with other names."
        )
    context.report_progress("export", total=manifest.written)
    splits = []
    with prepare_empty_directory(output) as create_file:
        for split, tfds_split in names.items():
            shards = [shard for shard in manifest.shards if shard.split == split]
            size = 0
            for index, shard in enumerate(shards):
                reader = open_shard(directory, shard, manifest)
                file_name = f"{name}-{tfds_split}.tfrecord-{index:05d}-of-{len(shards):05d}"
                with create_file(file_name) as file:
                    for records in _convert_records(reader, manifest.features, features):
                        file.write(records.data.data)
                        size += len(records.data)
                        context.report_progress("export", len(records))
            lengths = [str(shard.records) for shard in shards]
            splits.append({"name": tfds_split, "shardLengths": lengths, "numBytes": str(size)})
        info = {"name": name, "version": "1.0.0", "fileFormat": "tfrecord", "splits": splits}
        with create_file("features.json") as file:
            file.write(json.dumps(_describe_features(features), indent=1).encode())
        with create_file("dataset_info.json") as file:  # Last: it marks completion.
            file.write(json.dumps(info, indent=1).encode())
    return names


def _to_identifier(text: str) -> str:
    return re.sub(r"\W", "_", text, flags=re.ASCII)


def _to_tfds_feature(name: str, field: Field) -> Feature:
    """An encoding of `field` that TFDS can decode. Its lists vary along the first axis only."""
    if field.dtype == STRING and field.shape[:1] == (0,):
        field = Field(STRING, (None, *field.shape[1:]))
    # TensorFlow cannot parse a list into a fixed shape with an axis of size 0.
    as_list = None not in field.shape[1:] and 0 not in field.shape
    if field.dtype == STRING and not as_list:
        raise UsageError(
            f"TFDS cannot hold '{name}', which is {field}: an array of strings may vary or be "
            "empty in its first axis only. Leave it out of the conversion, or fix its shape."
        )
    if field.dtype == "uint32":  # TFDS cannot decode it from bytes.
        if as_list:
            return Feature.from_field(field, "int64_list")
        return Feature("int64", field.shape, "raw")
    return Feature.from_field(field, None if as_list else "raw")


def _convert_records(
    reader: ShardReader, stored: Mapping[str, Feature], target: Mapping[str, Feature]
) -> Iterator[Records]:
    nested = [name for name, feature in target.items() if feature.shape.count(None) > 1]

    def convert_blocks(block_range: tuple[int, int]) -> Records:
        records = reader.read_blocks(*block_range)
        if stored == target and not nested:
            return records
        columns, features = parse_examples(records, stored), dict(target)
        for name, feature in target.items():
            cast = partial(np.asarray, dtype=feature.numpy_dtype)
            columns[name] = map_arrays(cast, columns[name])
        for name in nested:  # TFDS keeps such a feature as NAME/value beside NAME/shape.
            shape_name = get_shape_feature_name(name)
            columns[shape_name] = np.array([sample.shape for sample in columns[name]])
            features[shape_name] = Feature("int64", (len(target[name].shape),), "int64_list")
            columns[f"{name}/value"], features[f"{name}/value"] = columns[name], features.pop(name)
        return encode_examples(columns, features)

    return map_in_order(convert_blocks, reader.list_block_ranges(), count_usable_cores())


def _describe_features(features: Mapping[str, Feature]) -> dict[str, Any]:
    entries, class_name = {}, f"{_FEATURES_MODULE}.tensor_feature.Tensor"
    for name, feature in features.items():
        shape = {"dimensions": [-1 if size is None else size for size in feature.shape]}
        encoding = "bytes" if feature.encoding == "raw" else "none"
        tensor = {"shape": shape, "dtype": feature.dtype, "encoding": encoding}
        entries[name] = {"pythonClassName": class_name, "tensor": tensor}
    class_name = f"{_FEATURES_MODULE}.features_dict.FeaturesDict"
    return {"pythonClassName": class_name, "featuresDict": {"features": entries}}
