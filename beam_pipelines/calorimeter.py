"""Converts calorimeter events to shards of images and grid labels, from the trainer's JSON config."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Self

import numpy as np
import pydantic
from pydantic import AliasPath, Field

from shardmill.api import stream
from shardmill.core.batch import Batch, Note, Rejected
from shardmill.core.errors import UsageError
from shardmill.core.features import Array
from shardmill.core.units import Count, UnitFraction, parse_fraction
from shardmill.dataset.manifest import Manifest
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.recipe import Recipe, translate_recipe_errors
from shardmill.recipe.documents import read_text_file
from shardmill.steps import Cast, ExpectShape, Rename, Slice
from shardmill.steps.base import Outcome
from shardmill.steps.notation import STEPS

TRUTH_COLUMN_COUNT = 14
"""Whether the object exists, its box, and its class flags."""
_CHANNEL_COUNT = 7
_BOX = slice(1, 5)
_FIRST_CLASS = slice(5, 10)
_SECOND_CLASS = slice(10, 12)
_NO_CLASS = slice(12, 14)
_DEFAULT_CELL_PIXELS = 32

ConfigLike = str | os.PathLike[str] | Mapping[str, Any]


@STEPS.register("calorimeter_grid_labels")
@dataclass(frozen=True)
class GridLabels:
    """Replaces `truth` with `label`. An object's centre cell holds its box in cells, 1 and its classes."""

    height: int
    width: int
    grid_h: int
    grid_w: int

    reads: ClassVar[frozenset[str]] = frozenset(["truth"])
    writes: ClassVar[frozenset[str]] = frozenset(["label"])
    can_filter: ClassVar[bool] = True

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        arrays = dict(batch.arrays)
        truth = np.asarray(arrays.pop("truth"), np.float64)
        event_indices, object_indices = np.nonzero(truth[..., 0] == 1)
        objects = truth[event_indices, object_indices]
        x, y = objects[:, 1], objects[:, 2]
        is_valid = (x >= 0) & (x < self.width) & (y >= 0) & (y < self.height)
        is_valid &= (np.abs(objects) <= np.finfo(np.float32).max).all(axis=1)
        if is_valid.all():
            yield from self._add_labels(Batch(arrays, batch.keys), event_indices, objects)
            return
        invalid_events, first_indices = np.unique(event_indices[~is_valid], return_index=True)
        for index in np.flatnonzero(~is_valid)[first_indices]:
            keys = batch.keys.take(event_indices[[index]])
            yield Rejected(keys, *self._describe_problem(object_indices[index], objects[index]))
        if len(invalid_events) < len(batch):
            yield from self(batch.take(np.setdiff1d(np.arange(len(batch)), invalid_events)))

    def _describe_problem(self, object_index: int, row: Array) -> tuple[str, str]:
        if 0 <= row[1] < self.width and 0 <= row[2] < self.height:
            return "truth not finite", f"object {object_index} of 'truth' has NaN or an infinity"
        return "object outside the image", (
            f"object {object_index} of 'truth' has its centre at x {row[1]:g}, y {row[2]:g}, outside "
            f"the image of width {self.width} and height {self.height}"
        )

    def _add_labels(self, batch: Batch, events: Array, objects: Array) -> Iterator[Outcome]:
        values = np.ones((len(objects), _CHANNEL_COUNT))
        cell_size = [self.width / self.grid_w, self.height / self.grid_h]
        values[:, :4] = objects[:, _BOX] / (cell_size * 2)
        values[:, 5] = objects[:, _FIRST_CLASS].sum(axis=1)
        values[:, 6] = objects[:, _SECOND_CLASS].sum(axis=1)
        grid = (len(batch), self.grid_h, self.grid_w)
        # A centre just inside the edge can round onto it.
        column, row = values[:, :2].astype(np.int64).T
        cells = np.ravel_multi_index((events, row, column), grid, mode="clip")
        # The last object in a cell wins, which numpy's assignment does not guarantee.
        used_cells, reverse_indices = np.unique(cells[::-1], return_index=True)
        label = np.zeros((*grid, _CHANNEL_COUNT), np.float32)
        label.reshape(-1, _CHANNEL_COUNT)[used_cells] = values[::-1][reverse_indices]
        classless = objects[:, _NO_CLASS].any(axis=1) & ~values[:, 5:].any(axis=1)
        yield batch.replace_column("label", label)
        if count := len(cells) - len(used_cells):
            yield Note("an object was overwritten by a later one in its grid cell", count)
        if count := int(classless.sum()):
            yield Note("an object has no class, being flagged only in columns 12 and 13", count)


class DataHandling(pydantic.BaseModel, frozen=True):
    input_file_glob: Annotated[str, Field(min_length=1)]
    image_shape: tuple[Count, Count, Count]
    classes: list[Any] = [0, 1]
    grid_h: Count | None = None
    grid_w: Count | None = None
    training_to_validation_ratio: UnitFraction = 0.5

    @pydantic.field_validator("classes")
    @classmethod
    def _validate_class_count(cls, classes: list[Any]) -> list[Any]:
        if len(classes) != 2:
            raise ValueError(f"labels hold 2 classes, so list 2, not {len(classes)}")
        return classes

    @pydantic.model_validator(mode="after")
    def _validate_grid_size(self) -> Self:
        _, height, width = self.image_shape
        if (self.grid_h or 1) > height or (self.grid_w or 1) > width:
            raise ValueError("grid_h and grid_w count cells, and cannot exceed the image's pixels")
        return self


class Config(pydantic.BaseModel, frozen=True):
    """Ignores the trainer's other keys."""

    data_handling: DataHandling
    batch_size: Count | None = Field(None, validation_alias=AliasPath("training", "batch_size"))
    rank: pydantic.NonNegativeInt = 0
    nranks: Count = 1


def load_config(config: ConfigLike) -> Config:
    path, content = "The config", config
    if not isinstance(config, Mapping):
        path = os.fspath(config)
        try:
            content = json.loads(read_text_file(path))
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not JSON: {error}.") from None
    with translate_recipe_errors(lambda key: f"{path}: {'.'.join(map(str, key))}" if key else path):
        return Config.model_validate(content)


def recipe(config: ConfigLike) -> Recipe:
    data_handling = load_config(config).data_handling
    ratio = data_handling.training_to_validation_ratio
    _, height, width = data_handling.image_shape
    grid_h = data_handling.grid_h or math.ceil(height / _DEFAULT_CELL_PIXELS)
    grid_w = data_handling.grid_w or math.ceil(width / _DEFAULT_CELL_PIXELS)
    return _build_base_recipe(data_handling.image_shape, grid_h, grid_w).updated(
        input=data_handling.input_file_glob,
        order="plain",
        split={"train": ratio, "validation": float(1 - parse_fraction(ratio))},
        split_by="order",
        group_by="file",
    )


def _build_base_recipe(shape: tuple[int, int, int], grid_h: int, grid_w: int) -> Recipe:
    channels, height, width = shape
    steps = [
        ExpectShape("raw", ((channels,), (height,), (width + 1,))),
        ExpectShape("truth", (None, (TRUTH_COLUMN_COUNT,))),
        Cast("truth", "float64"),
        GridLabels(height, width, grid_h, grid_w),
        Slice("raw", "..., :-1"),
        Cast("raw", "float32"),
        Rename("raw", "image"),
    ]
    recipe = Recipe(pipeline="calorimeter", sample="row")
    return recipe.updated(features=["raw", "truth"], steps=steps)


def get_recorded_recipe(manifest: Manifest) -> Recipe:
    image: Any = manifest.features["image"].shape
    label: Any = manifest.features["label"].shape
    return _build_base_recipe(image, *label[:2])


def tf_dataset(config: ConfigLike, split: str = "train", *, shuffle: int | None = 0) -> Any:
    """Returns repeating batches of `(image, label)` for the config's rank, like the original script."""
    parsed = load_config(config)
    if parsed.batch_size is None:
        raise UsageError("The config has no training.batch_size, which batches need.")
    options: dict[str, Any] = {"shuffle": shuffle, "rank": parsed.rank, "world_size": parsed.nranks}
    events = stream(recipe(config), split)
    return events.tf(parsed.batch_size, as_tuple=("image", "label"), **options).repeat()


def main(argv: list[str]) -> int:
    parser = PipelineParser("calorimeter", __doc__)
    add = parser.add_argument
    add("-c", "--config_file", required=True, metavar="FILE", help="the trainer's JSON config")
    add("--input", nargs="+", action="extend", metavar="GLOB", help="in place of input_file_glob")
    add("--output", required=True, metavar="DIR", help="the dataset's directory")
    parser.add_shared_flags(
        split="in place of the config's training_to_validation_ratio",
        group_by="what stays in one split: sample or file (file)",
        split_by="order, the default, cuts contiguous ranges",
    )
    flags, beam_flags = parser.parse_flags(argv)
    run_command(recipe(flags.pop("config_file")), flags, beam_flags)
    return 0


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.calorimeter")
