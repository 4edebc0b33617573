"""Converts the renders, voxel latents and loss maps of SingleViewReconstruction to its shards."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from shardmill import steps, storage
from shardmill.console.terminal import print_stderr, print_stdout
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import Array
from shardmill.core.statistics import Statistics
from shardmill.engine.publish.output_directory import is_generated_file
from shardmill.launcher.arguments import PipelineParser
from shardmill.launcher.command import run_module
from shardmill.launcher.conversion import run_command
from shardmill.recipe import Recipe
from shardmill.steps.normalization import Normalization

MEAN_FILE = "color_normal_mean.hdf5"
"""The mean images that the trainer reads beside its shards."""
_RENDER_FILE = "{house}/blenderproc/{camera}.hdf5"
_LOSS_FILE = "{house}/voxelgrid/output_{camera}_loss_avg.hdf5"
_IMAGE_SHAPE = (None, None, (3, 4))
_FLOAT_DTYPES = ("float32", "float64")


class _MeanOnly(Normalization, frozen=True):
    """The mean file needs no other statistic, and those cost several passes over each image."""

    @property
    def needs_dispersion(self) -> bool:
        return False


_CENTERING = {"method": "center", "per_element": True, "dtype": "float32"}

SCENES = Recipe().updated(
    pipeline="scenes",
    sample="file",
    pattern="{house}/voxelgrid/output_{camera:d}.hdf5",
    features={
        "color": {"file": _RENDER_FILE, "path": "colors"},
        "normal": {"file": _RENDER_FILE, "path": "normals"},
        "voxel": "encoded_voxelgrid",
        "lossmap": {"file": _LOSS_FILE, "path": "lossmap"},
    },
    steps=[
        steps.ExpectDtype("color", ("uint8",)),
        steps.ExpectShape("color", _IMAGE_SHAPE),
        steps.Slice("color", "..., :3"),
        steps.MinNonzero("color", 0.8),
        steps.Cast("color", "float32"),
        steps.ExpectDtype("normal", _FLOAT_DTYPES),
        steps.ExpectShape("normal", _IMAGE_SHAPE),
        steps.Slice("normal", "..., :3"),
        steps.ExpectFinite("normal"),
        steps.Transpose("normal", (2, 0, 1)),
        steps.Cast("normal", "float64"),
        steps.ExpectDtype("voxel", _FLOAT_DTYPES),
        steps.Cast("voxel", "float32"),
        steps.ExpectFinite("voxel"),
        steps.Transpose("voxel", (3, 0, 1, 2)),
        steps.ExpectShape("lossmap", (None, None, None)),
        steps.Cast("lossmap", "float32"),
        steps.ExpectFinite("lossmap"),
    ],
    normalize={"color": _MeanOnly(method="none", per_element=True), "normal": _CENTERING},
    fixed_shapes=True,
    max_invalid="50%",
    records_per_shard=100,
    name_template="{split}_{index}.tfrecord",
)


@dataclass(frozen=True)
class MeanFile:
    path: str | None
    """The file to use, or None to compute one."""
    is_in_output: bool = False
    """Whether the user's own copy is already in the output directory."""

    def load_statistics(self) -> dict[str, Statistics]:
        mean = np.ascontiguousarray(_read_means(str(self.path))[1].transpose(2, 0, 1))
        unknown = np.zeros((), np.int64)
        return {"normal": Statistics(unknown, unknown, mean)}

    def build_side_files(self, statistics: Mapping[str, Statistics]) -> dict[str, bytes]:
        import h5py

        if self.path:
            return {} if self.is_in_output else {MEAN_FILE: storage.read_bytes(self.path)}
        content = io.BytesIO()
        with h5py.File(content, "w") as file:
            file["color"] = statistics["color"].mean
            file["normal"] = statistics["normal"].mean.transpose(1, 2, 0)
        return {MEAN_FILE: content.getvalue()}


def _select_mean_file(flag_path: str | None, output: str, roots: Sequence[str]) -> MeanFile:
    """A mean file that shardmill did not write belongs to a trained model, and is never replaced."""
    output_file = _find_user_file(output)
    if flag_path is None:
        paths = [path for path in (output_file, *map(_find_user_file, roots)) if path]
    else:
        paths = [path for path in (storage.make_absolute(flag_path), output_file) if path]
        if not storage.file_exists(paths[0]):
            raise UsageError(f"--mean: there is no file {flag_path}.")
    for other in paths[1:]:
        if not all(map(np.array_equal, _read_means(paths[0]), _read_means(other))):
            raise UsageError(
                f"{paths[0]} and {other} hold different means. "
                "Move away the one that the model was not trained with."
            )
    return MeanFile(paths[0] if paths else None, output_file is not None)


def _find_user_file(directory: str) -> str | None:
    path = storage.join_path(directory, MEAN_FILE)
    is_user_file = storage.file_exists(path) and not is_generated_file(directory, MEAN_FILE)
    return path if is_user_file else None


def _read_means(path: str) -> tuple[Array, Array]:
    import h5py

    content = io.BytesIO(storage.read_bytes(path))
    try:
        with h5py.File(content, "r") as file:
            means = [np.asarray(file[name], np.float64) for name in ("color", "normal")]
    except (OSError, KeyError, TypeError, ValueError) as error:
        expected = "an HDF5 file with the numeric datasets 'color' and 'normal'"
        raise ShardmillError(f"{path} must be {expected} ({error}).") from None
    for name, mean in zip(("color", "normal"), means, strict=True):
        if len(shape := mean.shape) != 3 or shape[2] not in (3, 4):
            raise ShardmillError(f"{path}: '{name}' has shape {shape}, not (height, width, 3).")
        if not np.isfinite(mean).all():
            raise ShardmillError(f"{path}: '{name}' has NaN or an infinity.")
    if means[0].shape[:2] != means[1].shape[:2]:
        raise ShardmillError(f"{path}: 'color' is {means[0].shape}, but 'normal' {means[1].shape}.")
    return means[0][..., :3], means[1][..., :3]


def main(argv: list[str]) -> int:
    parser = PipelineParser("scenes", __doc__)
    add = parser.add_argument
    input_help = "the directory that holds the houses"
    add("--input", required=True, nargs="+", action="extend", metavar="ROOT", help=input_help)
    add("--output", required=True, metavar="DIR", help="the dataset's directory")
    add("--mean", metavar="FILE", help="a color_normal_mean.hdf5 to use; by default it is computed")
    parser.add_shared_flags(
        records_per_shard="put this many records in each shard (100)",
        shard_size="or make shards of about this size before compression, such as 256MB",
        max_invalid="how many unreadable or malformed samples to set aside (half)",
    )
    flags, beam_flags = parser.parse_flags(argv)

    roots = [storage.make_absolute(root) for root in flags["input"]]
    flags["input"] = [storage.join_path(root, "**/voxelgrid/output_*.hdf5") for root in roots]
    mean = _select_mean_file(flags.pop("mean", None), storage.make_absolute(flags["output"]), roots)
    recipe = SCENES.updated(side_files=mean.build_side_files)
    if mean.path:
        print_stderr(f"Using the mean images in {mean.path}.")
        recipe = recipe.updated(statistics=mean.load_statistics, normalize={"normal": _CENTERING})
    summary = run_command(recipe, flags, beam_flags, mean=mean.path)
    if summary and sum(shard.split == "train" for shard in summary.manifest.shards) < 3:
        print_stdout(
            "  Note: the trainer tests on two shards and so needs three. Use --num_shards 3."
        )
    return 0


if __name__ == "__main__":
    run_module("shardmill.beam_pipelines.scenes")
