"""The calorimeter, pose and gqn pipelines, each also on a tenth of its input."""

import gzip
import json
import struct
from collections.abc import Callable
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import simplejpeg

from benchmarks.codec_time import (
    create_chunk_inflate_codec,
    create_deflate_codec,
    create_jpeg_codec,
)
from benchmarks.comparison import assert_same_examples
from benchmarks.input_sizes import CONSTANT_MEMORY_BOUND, INPUT_FRACTIONS, create_sized_runs
from benchmarks.job import (
    TUNED,
    BenchmarkError,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_peer_command,
    scale_count,
)
from shardmill.core.features import STRING, Feature
from shardmill.output_formats.tfrecord.encode import encode_examples

EVENT = (16, 256, 5761)
GQN = "shepard_metzler_5_parts"
VIEWS = 15


def write_events(path: Path, count: int, seed: int, compression: str | None = None) -> None:
    """A few showers and scattered hits, in a detector that is otherwise empty."""
    rng = np.random.default_rng(seed)
    truth = np.zeros((count, 8, 14), np.float32)
    truth[..., 0] = rng.random((count, 8)) < 0.6
    truth[..., 1:5] = rng.uniform([40, 20, 8, 8], [5720, 236, 80, 40], (count, 8, 4))
    truth[..., 5:] = np.eye(9)[rng.integers(0, 9, (count, 8))]
    raw = np.zeros((count, *EVENT), np.float32)
    for event, objects in zip(raw, truth, strict=True):
        event.reshape(-1)[rng.integers(0, event.size, 50_000)] = rng.exponential(1, 50_000)
        for x, y, w, h in objects[objects[:, 0] == 1, 1:5].astype(int):
            shower = event[:, y - h // 2 : y + h // 2, x - w // 2 : x + w // 2]
            shower += rng.exponential(5, shower.shape) * (rng.random(shower.shape) < 0.3)
    with h5py.File(path, "w") as file:
        for name, values in {"truth": truth, "raw": raw}.items():
            file.create_dataset(name, data=values, compression=compression)


def write_configs(directory: Path) -> None:
    for size in INPUT_FRACTIONS:
        data = {
            "input_file_glob": f"{directory}/{size}/*.h5",
            "image_shape": [16, 256, 5760],
            "classes": ["bjet", "other"],
            "training_to_validation_ratio": 1,
        }
        (directory / f"{size}.json").write_text(json.dumps({"data_handling": data}))


def write_frames(path: Path, count: int, seed: int) -> None:
    """A body of 18 parts on a sloping floor, seen by a depth camera with a little noise."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[:424, :512].astype(np.float32)
    with path.open("wb") as file:
        file.write(struct.pack("<iii", count, 512, 424))
        for _ in range(count):
            middle_x, middle_y = rng.uniform([180, 170], [330, 250]).tolist()
            inside = np.maximum(1 - ((x - middle_x) / 110) ** 2 - ((y - middle_y) / 160) ** 2, 0)
            labels = (1 + (x // 40 + 3 * (y // 55)) % 18) * (inside > 0)
            noise = rng.standard_normal(x.shape, np.float32)
            file.write(labels.astype(np.uint8))
            file.write((1500 + y / 2 - 300 * np.sqrt(inside) + noise).astype("<f4"))


def write_scenes(path: Path, count: int, seed: int) -> None:
    """Coloured blocks on black, 15 views of 64 x 64 a scene."""
    rng = np.random.default_rng(seed)
    jpegs = np.empty((count, VIEWS), object)
    for index in np.ndindex(jpegs.shape):
        view = np.zeros((64, 64, 3), np.uint8)
        for top, left, *colour in rng.integers([10, 10, 0, 0, 0], [42, 42, 256, 256, 256], (5, 5)):
            view[top : top + 12, left : left + 12] = colour
        jpegs[index] = simplejpeg.encode_jpeg(view, 95, colorsubsampling="420")
    arrays = {"frames": jpegs, "cameras": rng.normal(size=(count, 75)).astype(np.float32)}
    features = {
        "frames": Feature(STRING, (VIEWS,), "bytes_list"),
        "cameras": Feature("float32", (75,), "float_list"),
    }
    path.write_bytes(encode_examples(arrays, features).data.tobytes())


def _list_sized_tasks(
    write: Callable[[Path, int, int], None], name: str, samples: int, directory: Path, scale: float
) -> Tasks:
    for size, fraction in INPUT_FRACTIONS.items():
        for part in range(4):
            path = directory / size / name.format(part + 1)
            path.parent.mkdir(parents=True, exist_ok=True)
            yield partial(write, path, scale_count(samples // 4, scale * fraction), part)


def assert_same_scenes(baseline: Path, candidate: Path) -> None:
    import torch

    names = [
        sorted(path.name for path in directory.glob("*.pt.gz"))
        for directory in (baseline, candidate)
    ]
    if names[0] != names[1] or not names[0]:
        raise BenchmarkError(f"{baseline} holds {names[0]}, but {candidate} {names[1]}.")
    for name in names[0]:
        with gzip.open(baseline / name) as left, gzip.open(candidate / name) as right:
            scenes = [torch.load(file, weights_only=False) for file in (left, right)]
        pairs = (pair for a, b in zip(*scenes, strict=True) for pair in zip(a, b, strict=True))
        if not all(np.array_equal(*pair) for pair in pairs):
            raise BenchmarkError(f"{name} differs: {baseline}, {candidate}.")


def _create_calorimeter_job(name: str, title: str, compression: str | None) -> Job:
    write = partial(write_events, compression=compression)
    data = InputSpec(name, partial(_list_sized_tasks, write, "events{}.h5", 64), write_configs)
    sized_runs = create_sized_runs(
        "calorimeter", "-c", "{data}/{size}.json", "--output", "{output}"
    )
    script = build_peer_command("tuned_calorimeter.py", "{data}/all.json", "{output}")
    runs = [*sized_runs, Run(TUNED, script, assert_same_examples, goal=1)]
    return Job(
        name,
        title,
        data,
        runs,
        [CONSTANT_MEMORY_BOUND],
        [create_chunk_inflate_codec("all/*.h5"), create_deflate_codec()],
    )


_POSE_SCRIPT = build_peer_command("tuned_pose.py", "{data}/all/train", "{output}")
_GQN_SCRIPT = build_peer_command("tuned_gqn.py", f"{{data}}/all/{GQN}/train", "{output}")

JOBS = [
    _create_calorimeter_job("calorimeter", "64 calorimeter events of 94 MB, contiguous", None),
    _create_calorimeter_job("calorimeter-gzip", "the same in h5py's own gzip chunks", "gzip"),
    Job(
        "pose",
        "3,200 pose frames of 512 x 424",
        InputSpec("pose", partial(_list_sized_tasks, write_frames, "train/Infant-batch{}", 3200)),
        [
            *create_sized_runs("pose", "--input", "{data}/{size}", "--output", "{output}"),
            Run(TUNED, _POSE_SCRIPT, assert_same_examples, goal=1),
        ],
        [CONSTANT_MEMORY_BOUND],
        [create_deflate_codec()],
    ),
    Job(
        "gqn",
        f"8,000 GQN scenes of {VIEWS} JPEG views",
        InputSpec(
            "gqn",
            partial(_list_sized_tasks, write_scenes, f"{GQN}/train/{{:03d}}-of-900.tfrecord", 8000),
        ),
        [
            *create_sized_runs("gqn", "{data}/{size}", GQN, "--output", "{output}"),
            Run(TUNED, _GQN_SCRIPT, assert_same_scenes, goal=1),
        ],
        [CONSTANT_MEMORY_BOUND],
        [create_jpeg_codec("all/**/*.tfrecord", VIEWS), create_deflate_codec()],
    ),
]
