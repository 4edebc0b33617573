"""`manifest.json`: the file that makes a directory a dataset."""

import json
import math
import os
import sys
from typing import Annotated, Any, Literal, Self

import numpy as np
import pydantic
from pydantic import AfterValidator

from shardmill import storage
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import STRING, Feature
from shardmill.core.image_encoding import IMAGE_ENCODINGS, can_encode_images

FORMAT_VERSION = 2
PYTHON_VERSION = "{}.{}".format(*sys.version_info)
"""The digests of Python steps cover bytecode, so they differ between Python versions."""
MANIFEST = "manifest.json"
REJECTED = "rejected.jsonl"
REPORT = "report.html"
STATISTICS = "statistics.npz"
STATISTICS_JSON = "statistics.json"

_DTYPE_CODES = "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]
_DTYPES = {STRING, *(np.dtype(code).name for code in _DTYPE_CODES)}
_REGISTERED_NAMES = {
    "FrameSource": "pose_frames",
    "RecordSource": "tfrecords",
    "ViewSource": "gqn_views",
    "Transformed": "transformed_dataset",
    "Verbatim": "verbatim",
    "TorchList": "torch_pickle",
}
"""For the class names that format version 1 recorded."""
_EMPTY_GZIP_BYTES = 20
_MAX_RANK = 63
"""numpy's maximum rank, minus the batch axis."""


def _validate_file_name(name: str) -> str:
    if any(part in ("", ".", "..") for part in name.split("/")) or {"\\", "\0"} & set(name):
        raise ValueError(f"{name!r} is not a file inside the dataset's directory")
    os.fsencode(name)  # Raises for a surrogate that stands for no byte.
    return name


def _validate_feature(feature: Feature) -> Feature:
    holds_strings = feature.encoding == "bytes_list"
    if feature.dtype not in _DTYPES or (feature.dtype == STRING) != holds_strings:
        raise ValueError(f"{feature.dtype!r} is no dtype that {feature.encoding} can hold")
    if feature.encoding in IMAGE_ENCODINGS and not can_encode_images(feature):
        raise ValueError(f"{feature.encoding} cannot hold {feature}")
    sizes = [1 if size is None else size for size in feature.shape]
    if min(sizes, default=0) < 0 or len(sizes) > _MAX_RANK or math.prod(filter(None, sizes)) >> 48:
        raise ValueError("its shape is not that of a sample")
    return feature


FileName = Annotated[str, AfterValidator(_validate_file_name)]
Count = Annotated[int, pydantic.Field(ge=0, lt=2**56)]


class Shard(pydantic.BaseModel, frozen=True):
    name: FileName
    split: str
    records: Count
    size: Count
    crc32c: str
    """Of the whole file, as eight hex digits."""
    index: FileName
    """The file that holds the shard's block offsets and the source of each record."""

    @pydantic.model_validator(mode="after")
    def _validate_record_count(self) -> Self:
        """Readers validate `records` when they open a shard, but never open an empty one."""
        if not self.records and self.size > _EMPTY_GZIP_BYTES:
            raise ValueError(f"it counts no record in {self.size:,} bytes")
        return self


class Inputs(pydantic.BaseModel, frozen=True):
    root: str
    """The directory that keys are relative to."""
    files: Count
    size: Count
    listing: FileName
    """JSON lines, one a file: `[key, size, modified, [[size, modified] of each companion]]`."""


class Manifest(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    pipeline: str
    file_format: str = "tfrecord"
    """`Sink.file_format`."""
    compression: Literal["gzip", "zstd", "none"]
    features: dict[str, Annotated[Feature, AfterValidator(_validate_feature)]]
    """Empty when the records were copied from files that do not describe them."""
    normalized_from: dict[str, str] = {}
    """The dtype that each normalised feature had before."""
    shards: list[Shard]
    found: Count
    filtered: dict[str, int]
    """How many samples the filters dropped, by reason."""
    invalid: dict[str, int]
    """How many samples were rejected as invalid, by reason."""
    notes: dict[str, int]
    """The summary's other notes, such as omitted arrays, with the count of each."""
    side_files: dict[FileName, str]
    """The CRC32C of each file other than the shards, the indexes, the listing and the manifest."""
    inputs: Inputs
    recipe: dict[str, Any]
    settings_hash: str
    inputs_hash: str
    python_version: str | None = None
    """The version that the digests of Python steps are for, if the recipe has such steps."""

    @property
    def splits(self) -> dict[str, int]:
        """The number of records in each split."""
        counts: dict[str, int] = {}
        for shard in self.shards:
            counts[shard.split] = counts.get(shard.split, 0) + shard.records
        return counts

    @property
    def is_readable(self) -> bool:
        """Whether shardmill can read the shards, and not only write them."""
        return self.file_format in ("tfrecord", "parquet")

    @property
    def copied(self) -> bool:
        """Whether the records came from other TFRecord files, unchanged."""
        return self.pipeline in ("reshard", "pyramid")

    @property
    def written(self) -> int:
        return sum(shard.records for shard in self.shards)

    @property
    def rejected(self) -> int:
        return sum(self.filtered.values()) + sum(self.invalid.values())

    @property
    def files(self) -> list[str]:
        """The names of the dataset's files, except the manifest."""
        shard_files = [name for shard in self.shards for name in (shard.name, shard.index)]
        return [*shard_files, self.inputs.listing, *self.side_files]

    @property
    def checksums(self) -> set[tuple[str, str]]:
        """The name and CRC32C of each file that a reader depends on."""
        statistics = {(name, crc) for name, crc in self.side_files.items() if name == STATISTICS}
        return statistics | {(shard.name, shard.crc32c) for shard in self.shards}

    def to_bytes(self) -> bytes:
        return json.dumps(self.model_dump(), indent=1).encode() + b"\n"


def read_manifest(path: str) -> Manifest:
    """Reads the manifest at `path`, of this format version or an earlier one."""
    try:
        content = json.loads(storage.read_bytes(path))
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise ShardmillError(
                f"{path} has format version {version}, and this shardmill reads up to "
                f"{FORMAT_VERSION}. Upgrade shardmill."
            )
        manifest = Manifest.model_validate(content)
        if manifest.format_version > 1:
            return manifest
        return manifest.model_copy(update={"recipe": _migrate_recipe(manifest)})
    except pydantic.ValidationError as error:
        first_error = error.errors()[0]
        problem = f"{'.'.join(map(str, first_error['loc']))}: {first_error['msg']}"
    except (ValueError, RecursionError, LookupError, TypeError, AttributeError) as error:
        problem = str(error)
    raise ShardmillError(f"{path} is damaged, or is not a shardmill manifest ({problem}).")


def _migrate_recipe(manifest: Manifest) -> dict[str, Any]:
    """Replaces the class names and code digests in a version 1 recipe with registered names."""
    recipe = {key: value for key, value in manifest.recipe.items() if key != "review"}
    for key in recipe.keys() & {"source", "shard_format"}:
        recipe[key] = {_REGISTERED_NAMES.get(name, name): v for name, v in recipe[key].items()}
    if recipe.get("pipeline") in ("pose", "calorimeter"):
        recipe["steps"] = [_migrate_step(step, manifest.features) for step in recipe["steps"]]
    return recipe


def _migrate_step(step: dict[str, Any], features: dict[str, Feature]) -> dict[str, Any]:
    match step.get("python", {}).get("name"):
        case "ToFloat16":
            return {"pose_float16": {"depth": "float16"}}
        case "CountOddLabels":
            return {"pose_count_unknown_labels": "label"}
        case "GridLabels":
            sizes = *features["image"].shape[1:], *features["label"].shape[:2]
            names = "height", "width", "grid_h", "grid_w"
            return {"calorimeter_grid_labels": dict(zip(names, sizes, strict=True))}
    return step


def find_manifest(directory: str) -> Manifest | None:
    path = storage.join_path(directory, MANIFEST)
    return read_manifest(path) if storage.file_exists(path) else None


def load_manifest(directory: str) -> Manifest:
    if manifest := find_manifest(directory):
        return manifest
    if storage.file_exists(directory):
        raise ShardmillError(f"{directory} is a file. Give the directory that a conversion wrote.")
    if not storage.is_directory(directory):
        raise ShardmillError(f"{directory}: there is no such folder.")
    raise ShardmillError(
        f"{directory} is not a dataset: it has no {MANIFEST}. "
        "If a conversion was interrupted, run it again."
    )


def load_readable_manifest(directory: str) -> Manifest:
    """Like `load_manifest`, but raises unless the shards are TFRecord or Parquet files."""
    manifest = load_manifest(directory)
    if not manifest.is_readable:
        message = f"The shards in {directory} are {manifest.file_format} files, not TFRecords."
        if manifest.file_format == "torch":
            message += " Load each with torch.load(gzip.open(path), weights_only=False)."
        raise UsageError(message)
    return manifest


def load_tfrecord_manifest(directory: str) -> Manifest:
    """Like `load_manifest`, but raises unless the shards are TFRecords."""
    manifest = load_readable_manifest(directory)
    if manifest.file_format != "tfrecord":
        raise UsageError(
            f"The shards in {directory} are Parquet files, and this command needs TFRecords. "
            f"Make them with: shardmill convert --input {directory} --output DIR"
        )
    return manifest
