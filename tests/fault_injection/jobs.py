"""The commands that faults are injected into, each on a tiny input."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tests.cloud import cases
from tests.reference import convert, write_h5, write_numbered_rows

_MODULE = """
import tensorflow_transform as tft

def preprocessing_fn(inputs):
    return {"id": inputs["id"], "x": tft.scale_to_0_1(inputs["x"])}
"""


class Job(NamedTuple):
    name: str
    prepare: Callable[[str], list[str]]
    """Writes the input below a directory, and returns the command without `--output`."""
    initial_flags: str = ""
    """Extra flags of the run that creates the pre-existing dataset."""
    flag: str = ""
    """The flag that allows the command to change that dataset."""
    appended_directory: str = ""
    """An input directory that is absent when that dataset is created."""


def _prepare_tables(root: str) -> list[str]:
    """`--max_invalid` would let an I/O error pass as a bad sample, if it were misclassified."""
    for day in range(3):
        x = np.random.default_rng(day).normal(day, 2, (120, 40)).astype("f4")
        x[day::50] = 0
        write_h5(Path(root, f"day{day}", "a.h5"), 50, x=x, y=np.arange(120))
    flags = "--sample row --min_nonzero x=0.5 --normalize x:0 --split train=0.8,test=0.2"
    flags += " --shuffle 1 --num_shards 2 --max_invalid 100%"
    return ["convert", "--input", f"{root}/*/*.h5", *flags.split()]


def _prepare_parquet(root: str) -> list[str]:
    return [*_prepare_tables(root), "--format", "parquet"]


def _prepare_dataset(root: str) -> list[str]:
    glob = write_numbered_rows(Path(root, "rows"), 20, 13)
    convert(Path(root, "dataset"), glob, sample="row", num_shards=2)
    Path(root, "module.py").write_text(_MODULE)
    return ["preprocess", "--input", f"{root}/dataset", "--module_file", f"{root}/module.py"]


def _create_job_pair(
    name: str, prepare: Callable[[str], list[str]], initial_flags: str
) -> list[Job]:
    return [Job(name, prepare), Job(f"{name}-overwrite", prepare, initial_flags, "--overwrite")]


JOBS = [
    *_create_job_pair("convert", _prepare_tables, "--num_shards 4"),
    Job("convert-append", _prepare_tables, flag="--append", appended_directory="day2"),
    *_create_job_pair("convert-parquet", _prepare_parquet, "--num_shards 4"),
    Job("convert-parquet-append", _prepare_parquet, flag="--append", appended_directory="day2"),
    *_create_job_pair("scenes", cases.scenes, "--limit 1"),
    *_create_job_pair("calorimeter", cases.calorimeter, "--records_per_shard 2"),
    *_create_job_pair("pose", cases.pose, "--records_per_shard 2"),
    *_create_job_pair("gqn", cases.gqn, "--batch_size 1"),
    *_create_job_pair("reshard", cases.reshard, "--num_shards 5"),
    *_create_job_pair("pyramid", cases.pyramid, "--set DATASET.PART_COUNT=3"),
]
PREPROCESS = Job("preprocess", _prepare_dataset)
