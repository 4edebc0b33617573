"""Copies the records of any TFRecord files, unparsed and checked, into new shards."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, ClassVar, override

from shardmill import storage
from shardmill.console.terminal import print_stdout
from shardmill.core.batch import Batch
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.hashing import compute_digest
from shardmill.dataset import value_types
from shardmill.dataset.manifest import (
    REJECTED,
    STATISTICS_JSON,
    Manifest,
    find_manifest,
    load_tfrecord_manifest,
)
from shardmill.dataset.side_files import read_statistics
from shardmill.engine.match.record_inputs import classify_inputs, validate_regrouping
from shardmill.engine.migration import migrate_for_reading
from shardmill.engine.naming import TRAIN
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.conversion import run_command
from shardmill.output_formats.base import SINKS, Features, Records, Sink
from shardmill.recipe import Recipe
from shardmill.sources.tfrecords.source import FramedBatch, TFRecordSource


@SINKS.register("verbatim")
class VerbatimSink(Sink, frozen=True):
    """Copies the records of a `TFRecordSource` unparsed."""

    uses_schema: ClassVar[bool] = False

    origin: str = ""
    """A digest of the inherited fields and side files, which an append must not change."""

    @property
    @override
    def file_format(self) -> str:
        return "tfrecord"

    @override
    def encode_batch(self, batch: Batch, features: Features) -> Records:
        assert isinstance(batch, FramedBatch)
        return batch.records


RESHARD = Recipe(
    pipeline="reshard", source=TFRecordSource(), shard_format=VerbatimSink(), never_skip=True
)


def _unify_value_types(manifests: Mapping[str, Manifest]) -> value_types.ValueTypes:
    """Rejects datasets in which one number has two meanings, since records are copied unparsed."""
    unified: value_types.ValueTypes = {}
    for directory, manifest in manifests.items():
        for name, value_type in value_types.get_value_types(manifest).items():
            earlier = unified.get(name, {})
            if key := value_types.find_value_type_conflict(earlier, value_type):
                raise ShardmillError(
                    f"Feature '{name}' has {key} {value_type.get(key)} in {directory}, but "
                    f"{earlier.get(key)} in another dataset, and reshard does not change records. "
                    f"Convert them again with the same `{key}` on that feature."
                )
            unified[name] = value_types.merge_value_types(earlier, value_type)
    return unified


def _get_inherited_keys(
    manifests: Mapping[str, Manifest], foreign: bool, unified_types: value_types.ValueTypes
) -> tuple[dict[str, Any], str | None]:
    """What all the inputs agree on, as keys of a recipe, and a note on what they do not."""
    if not any(manifest.features for manifest in manifests.values()):
        return {}, None
    (directory, first), *_ = manifests.items()
    if foreign or any(manifest.features != first.features for manifest in manifests.values()):
        return {}, (
            "the inputs are not all datasets with the same features, so shardmill.open gives "
            "these records unparsed"
        )
    fields = first.model_dump(mode="json", include={"features"})
    # Appended datasets may add classes, so these are no part of `origin`.
    types = {"features": unified_types} if unified_types else {}
    derived, checksums = _get_derived_fields(first)
    if any(_get_derived_fields(other) != (derived, checksums) for other in manifests.values()):
        note = "the inputs differ in their statistics or side files, so the result has none"
        origin = compute_digest(fields)
        sink = VerbatimSink(manifest_fields=fields | {"recipe": types}, origin=origin)
        return {"shard_format": sink}, note
    read_statistics(directory, first)  # Raises if they are damaged.
    names = [*checksums, *first.side_files.keys() & {STATISTICS_JSON}]
    names = [name for name in names if storage.file_exists(storage.join_path(directory, name))]
    origin = compute_digest([fields, derived, checksums])
    derived["recipe"] |= types
    verbatim = VerbatimSink(manifest_fields=fields | derived, origin=origin)
    return {"shard_format": verbatim, "side_files": partial(_read_files, directory, names)}, None


def _get_derived_fields(manifest: Manifest) -> tuple[dict[str, Any], dict[str, str]]:
    """What was computed from the whole dataset: as keys of a manifest, and as side files."""
    normalize = {key: value for key, value in manifest.recipe.items() if key == "normalize"}
    ignored = REJECTED, STATISTICS_JSON  # Version 1 has the same statistics without the latter.
    checksums = {name: crc for name, crc in manifest.side_files.items() if name not in ignored}
    return {"normalized_from": manifest.normalized_from, "recipe": normalize}, checksums


def _read_files(directory: str, names: Iterable[str], _: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: storage.read_bytes(storage.join_path(directory, name)) for name in names}


def _validate_grouping(flags: Mapping[str, Any], manifests: Mapping[str, Manifest]) -> None:
    if flags.get("group_by", "sample") not in ("sample", "file"):
        raise UsageError(
            "reshard does not look into records, so --group_by takes only sample or file."
        )
    if "split" in flags and "group_by" not in flags:
        validate_regrouping(manifests, "Use `shardmill convert` with --group_by FEATURE")


def main(argv: list[str]) -> int:
    parser = PipelineParser("reshard", __doc__)
    add = parser.add_argument
    input_help = "TFRecord files (plain, GZIP or ZLIB), or a dataset's directory"
    add("--input", required=True, nargs="+", action="extend", metavar="GLOB", help=input_help)
    add("--output", required=True, metavar="DIR", help="the new dataset's directory")
    parser.add_shared_flags(
        without=["format", "max_invalid"],
        split="such as train=0.8,test=0.2; by default a dataset keeps its splits",
        group_by="what stays in one split: sample or file",
    )
    flags, beam_flags = parser.parse_flags(argv)
    inputs = classify_inputs(flags["input"], flags["output"], flags.get("overwrite", False))
    if "split" not in flags and list(inputs.by_split) != [TRAIN]:
        flags["split_inputs"] = inputs.by_split
        del flags["input"]
    else:
        flags["input"] = [glob for globs in inputs.by_split.values() for glob in globs]
    manifests = {
        path: migrate_for_reading(path, load_tfrecord_manifest(path)) for path in inputs.shards
    }
    _validate_grouping(flags, manifests)
    base = find_manifest(storage.make_absolute(flags["output"])) if flags.get("append") else None
    types = _unify_value_types(({flags["output"]: base} if base else {}) | manifests)
    keys, loss_note = _get_inherited_keys(manifests, bool(inputs.foreign), types)
    run_command(RESHARD.updated(**keys), flags, beam_flags)
    for note in filter(None, [loss_note, *inputs.list_notes()]):
        print_stdout(f"  Note: {note}")
    return 0
