"""Other input formats than HDF5, each against a tuned script on that format's own library."""

import io
import tarfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from isal import igzip
from numpy.typing import NDArray
from PIL import Image

from benchmarks.codec_time import create_deflate_codec
from benchmarks.comparison import assert_same_examples
from benchmarks.input_sizes import CONSTANT_MEMORY_BOUND, INPUT_FRACTIONS, create_sized_runs
from benchmarks.job import TUNED, InputSpec, Job, Run, Tasks, build_peer_command, scale_count
from benchmarks.jobs.convert import generate_labels

_PART_COUNT = 4
_PHOTO_VARIANT_COUNT = 500


def _generate_slices(rng: np.random.Generator, *shape: int) -> NDArray[np.uint16]:
    """A gradient with detector noise."""
    gradient = 3 * np.indices(shape[-2:], np.uint16).sum(axis=0, dtype=np.uint16)
    return gradient + rng.integers(0, 40, shape, np.uint16)


def write_zarr(path: Path, count: int, seed: int) -> None:
    import zarr

    values = _generate_slices(np.random.default_rng(seed), count, 128, 128)
    zarr.create_array(f"{path}.zarr", data=values, chunks=(50, 128, 128))


def write_parquet(path: Path, count: int, seed: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    floats = np.random.default_rng(seed).normal(0, 1, (16, count)).astype(np.float32)
    columns = {f"x{index:02d}": column for index, column in enumerate(floats)}
    table = pa.table(columns | {"y": generate_labels(count, seed, 100_000)})
    pq.write_table(table, f"{path}.parquet", row_group_size=100_000)


def write_nifti(path: Path, count: int, seed: int) -> None:
    import nibabel

    rng = np.random.default_rng(seed)
    for index in range(count):
        volume = _generate_slices(rng, 128, 192, 192).view(np.int16).T
        content = nibabel.Nifti1Image(volume, np.eye(4)).to_bytes()
        Path(f"{path}-{index:04d}.nii.gz").write_bytes(igzip.compress(content))


def write_tiff(path: Path, count: int, seed: int) -> None:
    import tifffile

    rng, codec = (
        np.random.default_rng(seed),
        {"compression": "zlib", "compressionargs": {"level": 1}},
    )
    for index in range(count):
        tifffile.imwrite(f"{path}-{index:04d}.tif", _generate_slices(rng, 512, 512), **codec)


def write_tar(path: Path, count: int, seed: int) -> None:
    """The photos repeat, farther apart than a compressor can see."""
    rng, photos = np.random.default_rng(seed), []
    for _ in range(min(count, _PHOTO_VARIANT_COUNT)):
        image = Image.fromarray(rng.integers(0, 256, (40, 40, 3), np.uint8)).resize((256, 256))
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        photos.append(buffer.getvalue())
    with tarfile.open(f"{path}.tar", "w", format=tarfile.GNU_FORMAT) as archive:
        for index in range(count):
            member, content = tarfile.TarInfo(f"{index:06d}.jpg"), photos[index % len(photos)]
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def _list_sized_tasks(
    write: Callable[[Path, int, int], None], sample_count: int, directory: Path, scale: float
) -> Tasks:
    for size, fraction in INPUT_FRACTIONS.items():
        (directory / size).mkdir()
        count = scale_count(sample_count // _PART_COUNT, scale * fraction)
        for part in range(_PART_COUNT):
            yield partial(write, directory / size / f"part{part}", count, part)


def _create_job(
    name: str, title: str, write: Callable[[Path, int, int], None], sample_count: int, *flags: str
) -> Job:
    data = InputSpec(name, partial(_list_sized_tasks, write, sample_count))
    paths = "--input", "{data}/{size}/*", "--output", "{output}"
    script = build_peer_command("tuned_formats.py", name, "{data}/all/*", "{output}")
    runs = [
        *create_sized_runs("convert", *paths, *flags),
        Run(TUNED, script, assert_same_examples, 1),
    ]
    title = f"{sample_count:,} {title}"
    return Job(
        f"input-{name}", title, data, runs, [CONSTANT_MEMORY_BOUND], [create_deflate_codec()]
    )


JOBS = [
    _create_job("zarr", "slices of 128 x 128 in Zarr", write_zarr, 32_000, "--sample", "row"),
    _create_job("parquet", "rows of 17 columns in Parquet", write_parquet, 6_000_000),
    _create_job("nifti", "volumes of 192 x 192 x 128 in .nii.gz", write_nifti, 80),
    _create_job("tiff", "TIFF files of 512 x 512", write_tiff, 1600),
    _create_job("tar", "JPEG files in tar archives", write_tar, 20_000, "--features", "image"),
]
