"""Converts DeepMind's GQN TFRecords to .pt.gz files for torch."""

import math
import shlex
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self, get_args, override

import numpy as np
import pydantic
import simplejpeg

from shardmill import storage
from shardmill.console.terminal import print_stdout
from shardmill.core.batch import Batch, InputFile, Rejected
from shardmill.core.errors import ShardmillError, UsageError, format_suggestion
from shardmill.core.features import STRING, Array, Column, Feature, Field, Indices
from shardmill.core.tuning import TUNING
from shardmill.core.units import AnyCase, Count, format_count
from shardmill.dataset.manifest import find_manifest
from shardmill.input_formats.image.checks import validate_jpeg
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.output_formats.tfrecord.files import read_records
from shardmill.output_formats.tfrecord.framing import RecordError, Records
from shardmill.output_formats.tfrecord.parse import parse_examples
from shardmill.output_formats.torch_pickle import TorchPickleSink
from shardmill.recipe import Recipe, translate_recipe_errors
from shardmill.sources import base
from shardmill.sources.base import SOURCES, FileRange, Partition, SourceLog
from shardmill.sources.tfrecords.source import FramedBatch, TFRecordSource, reject_damaged_record

DATASETS = {
    "jaco": (64, 11),
    "mazes": (84, 300),
    "rooms_ring_camera": (64, 10),
    "rooms_free_camera_no_object_rotations": (64, 10),
    "rooms_free_camera_with_object_rotations": (128, 10),
    "shepard_metzler_5_parts": (64, 15),
    "shepard_metzler_7_parts": (64, 15),
}
"""The side length of a view in pixels, and the view count of a scene."""
Mode = Literal["train", "test"]
_INPUT_GLOB = "*.tfrecord"
_SHARD_FLAGS = "records_per_shard num_shards shard_size format compression name_template"
_EXCLUDED_FLAGS = f"{_SHARD_FLAGS} split group_by split_by root shuffle"
"""The shared flags that do not apply to files named after their inputs."""
_CAMERA_VALUE_COUNT = 5
"""The camera values of one view: x, y, z, yaw and pitch."""

_decode_jpeg = partial(simplejpeg.decode_jpeg, fastdct=True, fastupsample=False)
"""Uses TensorFlow's defaults, so that the pixels equal those of the original script."""


@SOURCES.register("gqn_views")
class GqnSource(TFRecordSource, frozen=True):
    side: int
    views: int
    min_scenes: Count | None = None
    max_scenes: Count | None = None
    partition_bytes: ClassVar[int] = 1 << 20
    """JPEGs grow about tenfold."""

    @property
    def fields(self) -> dict[str, Field]:
        return {
            "frames": Field("uint8", (self.views, self.side, self.side, 3)),
            "cameras": Field("float32", (self.views, _CAMERA_VALUE_COUNT)),
        }

    @property
    def scene_bytes(self) -> int:
        return self.views * (3 * self.side**2 + 4 * _CAMERA_VALUE_COUNT)

    @override
    def resolve_layout(self, files: Sequence[InputFile]) -> Self:
        """Fails early if `files` belong to another dataset, because every scene would be invalid."""
        first = None
        with suppress(ShardmillError, OSError):  # The scan reports these errors.
            first = next(read_records(files[0].path)).take(slice(1))
        if first is None or self._can_decode(first):
            return self
        for side, views in DATASETS.values():
            if GqnSource(side=side, views=views)._can_decode(first):
                names = " or ".join(name for name in DATASETS if DATASETS[name] == (side, views))
                raise ShardmillError(
                    f"{files[0].path} has scenes of {views} views of {side} x {side} pixels, as in "
                    f"{names}, and not {self.views} of {self.side} x {self.side}. "
                    "Give the directory its dataset's name, and pass that as DATASET."
                )
        return self

    def _can_decode(self, records: Records) -> bool:
        with suppress(RecordError):
            return bool(self._decode_columns(records))
        return False

    @override
    def list_partitions(
        self, file: InputFile, file_range: FileRange, log: SourceLog
    ) -> Iterator[Partition]:
        items = list(base.interleave_log(partial(super().list_partitions, file, file_range)))
        scene_count = sum(len(item) for item in items if isinstance(item, Partition))
        if scene_count < (self.min_scenes or 0):
            limit, reason = 0, "in a file under --min_scenes"
        else:
            limit, reason = self.max_scenes or scene_count, "beyond --max_scenes"
        for item in items:
            if not isinstance(item, Partition):
                base.add_log_entry(log, item)
                continue
            rows = item.get_sample_indices()
            if kept_count := int(rows.searchsorted(limit)):
                nbytes = kept_count * self.scene_bytes
                yield replace(item.take_first(kept_count), fields=self.fields, nbytes=nbytes)
            if kept_count < len(item):
                keys = item.get_keys(rows[kept_count:])
                detail = f"the file has {format_count(scene_count, 'scene')}"
                log.add_entry(Rejected(keys, reason, detail, invalid=False))

    @override
    def read(
        self, partition: Partition, sample_indices: Indices, features: Collection[str]
    ) -> Iterator[Batch | Rejected]:
        step = max(TUNING.partition_bytes // self.scene_bytes, 1)
        for outcome in super().read(partition, sample_indices, features):
            if isinstance(outcome, FramedBatch):
                yield from self._decode_scenes(outcome, step)
            else:
                yield outcome

    def _decode_scenes(self, framed: FramedBatch, step: int) -> Iterator[Batch | Rejected]:
        for start in range(0, len(framed), step):
            part = framed.take(slice(start, start + step))
            try:
                yield Batch(self._decode_columns(part.records), part.keys)
            except RecordError as error:
                if len(part) == 1:
                    yield reject_damaged_record(part.keys, error, "bad scene")
                else:
                    yield from self._decode_scenes(part, 1)

    def _decode_columns(self, records: Records) -> dict[str, Column]:
        encoded = Feature(STRING, (self.views,), "bytes_list")
        cameras = Feature.from_field(self.fields["cameras"])
        columns = parse_examples(records, {"frames": encoded, "cameras": cameras})
        frames = np.empty((len(records), self.views, self.side, self.side, 3), np.uint8)
        for record, (jpegs, scene) in enumerate(zip(columns["frames"], frames, strict=True)):
            for view, (jpeg, pixels) in enumerate(zip(jpegs, scene, strict=True)):
                try:
                    self._decode_view(jpeg, pixels, record)
                except (ValueError, OSError, SyntaxError) as error:
                    raise RecordError(record, f"has a bad JPEG as view {view} ({error}).") from None
        return columns | {"frames": frames}

    def _decode_view(self, jpeg: bytes, pixels: Array, record: int) -> None:
        height, width, _, _ = simplejpeg.decode_jpeg_header(jpeg)
        if (height, width) != (self.side, self.side):
            expected = f"this dataset's are {self.side} x {self.side}. Check the dataset's name."
            raise RecordError(record, f"has a view of {width} x {height} pixels, and {expected}")
        try:
            _decode_jpeg(jpeg, buffer=pixels)
        except ValueError:  # Some of libjpeg's warnings do not affect the pixels.
            validate_jpeg(jpeg)
            _decode_jpeg(jpeg, buffer=pixels, strict=False)


class Options(pydantic.BaseModel, frozen=True):
    base_dir: Annotated[str, pydantic.AfterValidator(storage.make_absolute)]
    dataset: Annotated[str, pydantic.AfterValidator(lambda name: name.rstrip("/"))]
    mode: Annotated[Mode, AnyCase] = "train"
    batch_size: Count | None = None
    first_n: Count | None = None
    min_scenes: Count | None = None
    max_scenes: Count | None = None
    tensors: bool = False

    @property
    def batched(self) -> bool:
        """Whether an input file can become several files."""
        return self.batch_size is not None and self.batch_size < (self.max_scenes or math.inf)

    @property
    def directory(self) -> str:
        return storage.join_path(self.base_dir, self.dataset, self.mode)

    def list_inputs(self) -> tuple[str, ...]:
        if self.dataset not in DATASETS:
            raise UsageError(
                f"There is no dataset '{self.dataset}'.{format_suggestion(self.dataset, DATASETS)} "
                f"The datasets are: {', '.join(DATASETS)}.\n{self._describe_available()}"
            )
        paths = [info.path for info in storage.match_below(self.directory, _INPUT_GLOB)]
        if not paths:
            hint = self._describe_available()
            raise ShardmillError(f"{self.directory} has no {_INPUT_GLOB} file. {hint}")
        if self.first_n:
            return tuple(sorted(paths, key=storage.get_natural_sort_key)[: self.first_n])
        return (storage.join_path(self.directory, _INPUT_GLOB),)

    def _describe_available(self) -> str:
        available = [
            f"{name} -m {mode}"
            for name in DATASETS
            for mode in get_args(Mode)
            if any(storage.match_below(storage.join_path(self.base_dir, name, mode), _INPUT_GLOB))
        ]
        if available:
            return f"With the BASE_DIR {self.base_dir}, you can convert: {', '.join(available)}."
        parent, separator, _ = f"{self.base_dir}/".rpartition(f"/{self.dataset}/")
        hint = f" Try the BASE_DIR {parent or '/'}." if separator else ""
        return f"The files must be BASE_DIR/DATASET/MODE/{_INPUT_GLOB}, and BASE_DIR comes first.{hint}"


def _validate_output_mode(output: str, mode: str) -> None:
    """Raises if `output` holds the other mode's files, which --overwrite would delete."""
    directory = storage.make_absolute(output)
    manifest = find_manifest(directory)
    if manifest and manifest.pipeline == "gqn" and mode not in manifest.splits:
        (other_mode,) = manifest.splits
        ends_with_mode = directory.endswith((f"/{other_mode}", f"-{other_mode}"))
        prefix = directory.removesuffix(other_mode) if ends_with_mode else f"{directory}-"
        raise UsageError(
            f"{output} holds the {other_mode} scenes, and loaders read every file in a directory. Put the "
            f"{mode} scenes beside it, with --output {shlex.quote(prefix + mode)}"
        )


def build_recipe(options: Options) -> Recipe:
    inputs = options.list_inputs()
    side, views = DATASETS[options.dataset]
    limits = options.model_dump(include={"min_scenes", "max_scenes"})
    source = GqnSource(side=side, views=views, **limits)
    members: Any = [(name, field.dtype, field.shape) for name, field in source.fields.items()]
    return Recipe(
        pipeline="gqn",
        source=source,
        root=options.directory,
        split_inputs={options.mode: inputs},
        output=options.directory,
        shard_format=TorchPickleSink(members=members, tensors=options.tensors),
        name_template="{stem}-{index:02d}.pt.gz" if options.batched else "{stem}.pt.gz",
        records_per_shard=options.batch_size if options.batched else None,
    )


def main(argv: list[str]) -> int:
    parser = PipelineParser("gqn", __doc__)
    add = parser.add_argument
    parser.add_positionals("BASE_DIR DATASET", "reads BASE_DIR/DATASET/MODE/*.tfrecord")
    add("--base_dir", metavar="DIR", help="BASE_DIR, as a flag")
    add("--dataset", metavar="NAME", help=f"DATASET, as a flag: {', '.join(DATASETS)}")
    add("-m", "--mode", metavar="train|test", help="train by default")
    add("-b", "--batch_size", metavar="N", help="scenes in an output file; by default all")
    add("-n", "--first_n", metavar="N", help="convert only the first N files")
    add("--max_scenes", metavar="N", help="keep only the first N scenes of each file")
    add("--min_scenes", metavar="N", help="skip files with fewer scenes")
    add("--tensors", action="store_true", help="save tensors, which load with weights_only=True")
    add("--output", metavar="DIR", help="a directory for this mode; by default the input's")
    parser.add_shared_flags(without=_EXCLUDED_FLAGS.split())
    flags, beam_flags = parser.parse_flags(argv)
    positionals = flags.pop("words")
    missing = [name for name in ("base_dir", "dataset") if name not in flags]
    if len(positionals) != len(missing):
        parser.error("expected BASE_DIR and DATASET, once each")
    flags |= zip(missing, positionals, strict=True)
    with translate_recipe_errors(lambda location: f"--{location[0]}"):
        options = Options(**{name: flags.pop(name) for name in Options.model_fields & flags.keys()})
    recipe = build_recipe(options)
    _validate_output_mode(flags.get("output", options.directory), options.mode)
    summary = run_command(recipe, flags, beam_flags)
    if summary and options.batched and len(summary.manifest.shards) > summary.manifest.inputs.files:
        print_stdout(
            f"  Note: every scene was kept, {options.batch_size} to a file. To keep only the first "
            f"of each input, as the script did, add --max_scenes {options.batch_size}."
        )
    return 0


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.gqn")
