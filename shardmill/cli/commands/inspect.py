"""Shows what is in a source file, in any TFRecord file, or in a dataset."""

import itertools
import json
import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from shardmill import storage
from shardmill.console.terminal import print_stdout
from shardmill.core.batch import NoteKind, classify_note
from shardmill.core.errors import ShardmillError
from shardmill.core.features import STRING, format_shape
from shardmill.core.units import format_count, format_size
from shardmill.dataset.manifest import MANIFEST, Manifest, find_manifest, load_manifest
from shardmill.input_formats.discovery import match_inputs, split_input_glob
from shardmill.input_formats.registry import identify_directory
from shardmill.input_formats.trees import HEADER_BYTES
from shardmill.input_formats.unsupported import READER_ADVICE, describe_known_format
from shardmill.launcher.arguments import Parser
from shardmill.loaders.dataset import Dataset
from shardmill.output_formats.tfrecord.files import NotTFRecordError
from shardmill.output_formats.tfrecord.parse_spec import parse_spec
from shardmill.output_formats.tfrecord.summary import SHOWN, format_first_values, summarize_file

_COMPRESSION_TITLES = {"none": "uncompressed", "gzip": "GZIP", "zlib": "ZLIB", "zstd": "zstd"}
_MANIFEST_KEYS = {"pipeline", "file_format", "compression", "found", "filtered", "invalid"}

Description = dict[str, Any]


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill inspect", description=__doc__)
    add = parser.add_argument
    add("path", nargs="+", metavar="PATH", help="a file, or a dataset's directory")
    add("--json", action="store_true", help="print a line of JSON for each path")
    add("--all", action="store_true", help="do not reduce a long tree to its arrays")
    flags = parser.parse_args(argv)
    for index, path in enumerate(flags.path):
        description = _describe_path(storage.make_absolute(path))
        if flags.json:
            print(json.dumps(description))
        else:
            text = "\n".join(_format_description(description, flags.all))
            print_stdout(f"\n{text}" if index else text)
    return 0


def _describe_path(path: str) -> Description:
    """The result's `kind` is "dataset", "tfrecord" or "source"."""
    directory, name = posixpath.split(path)
    is_file = storage.file_exists(path)
    if is_file and storage.is_archive_path(path) and split_input_glob(path)[0] == path:
        from shardmill.sources.tree import describe_archive

        return {"kind": "source", **describe_archive(path)}
    if not is_file and identify_directory(path) and (description := _describe_source(path)):
        return description
    if not is_file or name == MANIFEST:
        directory = directory if name == MANIFEST else path
        if manifest := find_manifest(directory):
            return _describe_dataset(directory, manifest)
        inputs = list(itertools.islice(match_inputs(directory), 2))
        if len(inputs) == 1 and identify_directory(inputs[0].path):  # A store with no root group.
            return _describe_source(inputs[0].path) or {}
        if not inputs:
            raise ShardmillError(f"{path}: there is no such file or dataset.")
        raise ShardmillError(
            f"{directory} is not a dataset: it has no {MANIFEST}. To inspect its files, name them. "
            "If a conversion was interrupted, run it again."
        )
    try:
        return _describe_tfrecord_file(path)
    except NotTFRecordError as error:
        if description := _describe_source(path):
            return description
        with storage.open_ranges(path) as file:
            if detail := describe_known_format(file.read_at(0, HEADER_BYTES)):
                raise ShardmillError(f"{path}: {detail}") from None
        raise ShardmillError(f"{error} Nor is it in an input format. {READER_ADVICE}.") from None


def _describe_source(path: str) -> Description | None:
    from shardmill.sources.tree import describe_file  # Datasets do not need this slow import.

    description = describe_file(path)
    return description and {"kind": "source", **description}


def _describe_tfrecord_file(path: str) -> Description:
    size = storage.stat_file(path).size
    description = {"kind": "tfrecord", "path": path, "size": size, **summarize_file(path)}
    directory, name = posixpath.split(path)
    try:
        manifest = load_manifest(directory)
    except ShardmillError:  # It is missing, or another tool wrote a file of that name.
        return description
    if shard := next((shard for shard in manifest.shards if shard.name == name), None):
        if shard.records != description["records"]:
            raise ShardmillError(
                f"{path} ends before record {description['records']}, and the manifest beside it "
                f"counts {shard.records:,}. Copy it again, or convert with --overwrite."
            )
        if manifest.features:
            description["parse_spec"] = parse_spec(manifest.features, with_shapes=True)
    return description


def _describe_dataset(directory: str, manifest: Manifest) -> Description:
    splits = {
        split: {"records": count, "shards": [s.name for s in manifest.shards if s.split == split]}
        for split, count in manifest.splits.items()
    }
    size, features = sum(shard.size for shard in manifest.shards), dict[str, Description]()
    description = {"kind": "dataset", "path": directory, "size": size, "records": manifest.written}
    recorded = manifest.model_dump(mode="json", include=_MANIFEST_KEYS)
    deferred = [text for text in manifest.notes if classify_note(text) is NoteKind.DEFERRED]
    description |= {"splits": splits, **recorded, "deferred": deferred, "features": features}
    if manifest.features and manifest.written and manifest.is_readable:
        split = next(shard.split for shard in manifest.shards if shard.records)
        sample = Dataset(directory, manifest, split)[0]
        for name, feature in manifest.features.items():
            values = format_first_values(np.asarray(sample[name], feature.numpy_dtype))
            features[name] = asdict(feature) | {"first_values": values}
            if manifest.file_format == "parquet":
                features[name]["encoding"] = "Parquet list" if feature.shape else "Parquet scalar"
        if manifest.file_format == "tfrecord":
            description["parse_spec"] = parse_spec(manifest.features, with_shapes=True)
    return description


def _format_description(description: Description, show_all: bool) -> Iterator[str]:
    if description["kind"] == "source":
        from shardmill.cli.commands.tree_text import format_tree

        yield format_tree(description, show_all)
        return
    compression = _COMPRESSION_TITLES[description["compression"]]
    is_dataset, size = description["kind"] == "dataset", format_size(description["size"])
    noun, records = "dataset" if is_dataset else "TFRecord file", description["records"]
    yield f"{description['path']}: {noun}, {compression}, {size}, {format_count(records, 'record')}"
    yield from (_format_dataset if is_dataset else _format_tfrecord_file)(description)
    if "parse_spec" in description:
        argument = "" if compression == "uncompressed" else f', compression_type="{compression}"'
        yield f"\nWith TensorFlow:\n\n{description['parse_spec']}\n"
        yield f"dataset = tf.data.TFRecordDataset(paths{argument}).map(parse)"


def _format_dataset(description: Description) -> Iterator[str]:
    for split, contents in description["splits"].items():
        records, names = format_count(contents["records"], "record"), contents["shards"]
        yield f"  {split}: {records} in {format_count(len(names), 'shard')}, such as {names[0]}"
    for kind in ("filtered", "invalid"):
        for reason, count in description[kind].items():
            yield f"  {kind}: {count:,} for {reason}"
    yield from (f"  Note: the conversion {text}." for text in description["deferred"])
    rows = [
        (name, f["dtype"], format_shape(f["shape"]), f["encoding"], _format_values(f))
        for name, f in description["features"].items()
    ]
    if rows:
        yield from _format_table(("feature", "dtype", "shape", "stored as", "first values"), *rows)
    elif description["file_format"] == "tfrecord":
        yield "Its records were copied without being parsed. Inspect a shard for their features."
    else:
        yield f"Its shards are {description['file_format']} files, not TFRecords."


def _format_tfrecord_file(description: Description) -> Iterator[str]:
    if "problem" in description:
        yield f"  Note: {description['problem']}"
        for key, title in ("context", "context"), ("lists", "feature lists"):
            if key in description:
                yield f"  {title}: {', '.join(description[key]) or 'none'}"
        if "first_bytes" in description:
            yield f"  It starts: {description['first_bytes']}".replace("\n", r"\n")
        return
    if description["examined"] < description["records"]:
        yield f"  The features are those of the first {description['examined']:,} records."
    rows = []
    for name, feature in description["features"].items():
        bounds = sorted({feature["min_length"], feature["max_length"]})
        lengths = " to ".join(f"{length:,}" for length in bounds)
        missing = f"{feature['missing']:,}" if feature["missing"] else ""
        kinds = " or ".join(feature["kinds"]) or "empty"
        rows.append((name, kinds, lengths, missing, _format_values(feature)))
    yield from _format_table(("feature", "kind", "length", "missing in", "first values"), *rows)


def _format_values(feature: Description) -> str:
    values = feature["first_values"]
    # JSON holds NaN and complex numbers as strings.
    is_text = feature.get("dtype") == STRING or "bytes_list" in feature.get("kinds", ())
    suffix = ", ..." if len(values) == SHOWN else ""
    return ", ".join(map(repr if is_text else str, values)) + suffix


def _format_table(*rows: Sequence[str]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    yield ""
    for row in rows:
        line = "  ".join(map(str.ljust, row, widths)).rstrip()
        yield f"  {line}".replace("\n", r"\n")
