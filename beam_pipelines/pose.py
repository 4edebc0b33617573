"""Converts pose_estimator's raw depth and label frames to TFRecord shards."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from pydantic.dataclasses import dataclass

from shardmill import storage
from shardmill.core.batch import Batch, Note
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import Array
from shardmill.dataset.manifest import Manifest
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.recipe import Recipe
from shardmill.sources.pose_frames import FrameSource
from shardmill.steps import Cast
from shardmill.steps.base import FeatureStep, Outcome, SampleRejectedError
from shardmill.steps.notation import STEPS

_MAX_LABEL = 18
_FLOAT16_MAX = 65504


@STEPS.register("pose_float16")
@dataclass(frozen=True)
class ToFloat16(Cast):
    """A cast to float16 whose rejection message suggests float32."""

    dtype: str = "float16"

    def transform_values(self, values: Array) -> Array:
        # Looking for overflow in the float16 result costs almost as much as the cast.
        if values.min(initial=0) >= -_FLOAT16_MAX and values.max(initial=0) <= _FLOAT16_MAX:
            return values.astype(np.float16)
        try:
            return super().transform_values(values)
        except SampleRejectedError as error:
            error.detail += f", as its largest is {_FLOAT16_MAX}. Use --depth_dtype float32"
            raise


@STEPS.register("pose_count_unknown_labels")
@dataclass(frozen=True)
class CountUnknownLabels(FeatureStep):
    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        labels = np.asarray(batch.arrays[self.feature])
        if count := int((labels.max(axis=(1, 2)) > _MAX_LABEL).sum()):
            yield Note(f"a frame has labels above {_MAX_LABEL}, which were kept", count)
        yield batch


def build_recipe(depth_dtype: str = "float16") -> Recipe:
    if depth_dtype not in ("float16", "float32"):
        raise UsageError(f"--depth_dtype: expected float16 or float32, found '{depth_dtype}'.")
    steps: list[Any] = [ToFloat16("depth")] if depth_dtype == "float16" else []
    return Recipe(
        pipeline="pose",
        source=FrameSource(),
        steps=(*steps, CountUnknownLabels("label")),
        encodings={"depth": "raw"},
        fixed_shapes=True,
    )


def get_recorded_recipe(manifest: Manifest) -> Recipe:
    return build_recipe(manifest.features["depth"].dtype)


def main(argv: list[str]) -> int:
    parser = PipelineParser("pose", __doc__)
    add = parser.add_argument
    add("--input", required=True, metavar="DIR", help="the directory that holds train/ and test/")
    add("--output", required=True, metavar="DIR", help="the dataset's directory")
    add("--depth_dtype", metavar="float16|float32", help="float16 by default, as the script wrote")
    parser.add_shared_flags(without=["split", "group_by", "split_by", "root"])
    flags, beam_flags = parser.parse_flags(argv)
    base_recipe = build_recipe(flags.pop("depth_dtype", "float16").lower())
    root = storage.make_absolute(flags.pop("input"))
    paths = {split: storage.join_path(root, split) for split in ("train", "test")}
    paths = {split: path for split, path in paths.items() if any(storage.match_below(path, "**"))}
    if not paths:
        hint = "Give the directory that holds those two."
        raise ShardmillError(f"{root} has no files in train/ or test/. {hint}")
    run_command(base_recipe.updated(root=root, split_inputs=paths), flags, beam_flags)
    return 0


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.pose")
