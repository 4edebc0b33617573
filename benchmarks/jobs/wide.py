"""Other inputs, settings and interfaces than the main jobs', against a plain script for each."""

import subprocess
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import h5py
import numpy as np
from PIL import Image

from benchmarks.codec_time import (
    create_chunk_inflate_codec,
    create_deflate_codec,
    create_shard_inflate_codec,
)
from benchmarks.comparison import assert_same_examples, assert_same_totals
from benchmarks.job import (
    Codec,
    InputSpec,
    Job,
    Run,
    Tasks,
    build_cli_command,
    build_peer_command,
    scale_count,
)
from benchmarks.jobs.convert import IMAGES, ROWS

STORAGE = {
    "contiguous": lambda shape: {},
    "auto-chunked": lambda shape: {"compression": "gzip", "shuffle": True},
    "one-chunk": lambda shape: {"compression": "gzip", "chunks": shape},
}


def write_table(directory: Path, count: int, storage: str) -> None:
    """Sensor readings: 40 drifting channels at 12 bits, with drop-outs."""
    rng = np.random.default_rng(0)
    x = (rng.normal(0, 4, (count, 40)).cumsum(axis=0).round() % 4096 / 8).astype(np.float32)
    x[rng.random(x.shape) < 0.04] = 0
    with h5py.File(directory / f"{storage}.h5", "w") as file:
        for name, values in {"x": x, "label": rng.integers(0, 500, count)}.items():
            file.create_dataset(name, data=values, **STORAGE[storage](values.shape))


def write_sentences(directory: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    lengths = rng.integers(1, 60, count)
    tokens = np.split(
        (rng.zipf(1.3, lengths.sum()) % 30_000).astype(np.uint16), lengths.cumsum()[:-1]
    )
    with h5py.File(directory / "ragged.h5", "w") as file:
        file.create_dataset(
            "tokens", data=np.array(tokens, object), dtype=h5py.vlen_dtype(np.uint16)
        )
        file["text"] = [" ".join(map("w{}".format, row.tolist())) for row in tokens]


def write_photos(directory: Path, count: int, class_index: int) -> None:
    rng = np.random.default_rng(class_index)
    (directory / f"photos/class{class_index}").mkdir(parents=True)
    for index in range(count):
        image = Image.fromarray(rng.integers(0, 256, (40, 40, 3), np.uint8)).resize((256, 256))
        image.save(directory / f"photos/class{class_index}/{index:06d}.jpg", quality=90)


def write_episodes(directory: Path, count: int, compression: str | None) -> None:
    """Short recordings, each in a file of its own."""
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(count):
        rows = rng.integers(5, 36)
        x = rng.normal(0, 1, (rows, 40)).cumsum(axis=0).round(2).astype(np.float32)
        with h5py.File(directory / f"{index:06d}.h5", "w") as file:
            for name, values in {"x": x, "label": rng.integers(0, 500, rows)}.items():
                file.create_dataset(name, data=values, compression=compression)


def _list_episode_tasks(directory: Path, scale: float) -> Tasks:
    for name, compression in {"contiguous": None, "gzip": "gzip"}.items():
        yield partial(write_episodes, directory / name, scale_count(20_000, scale), compression)


def list_input_tasks(directory: Path, scale: float) -> Tasks:
    yield from (
        partial(write_table, directory, scale_count(1_000_000, scale), name) for name in STORAGE
    )
    yield partial(write_sentences, directory, scale_count(500_000, scale))
    yield from (
        partial(write_photos, directory, scale_count(2500, scale), index) for index in range(8)
    )


def _list_table_tasks(directory: Path, scale: float) -> Tasks:
    return [partial(write_table, directory, scale_count(1_000_000, scale), "auto-chunked")]


def _convert_table(directory: Path) -> None:
    paths = "--input", f"{directory}/{TABLE}", "--output", f"{directory}/dataset"
    subprocess.run(build_cli_command("convert", *paths, "--sample", "row"), check=True)


DATA = InputSpec("wide", list_input_tasks)
CONVERTED = InputSpec("wide-converted", _list_table_tasks, _convert_table)
EPISODES = InputSpec("episodes", _list_episode_tasks)
_GOALS = dict.fromkeys(["small-gzip", "step", "transforms"], 2.5)
TABLE = "auto-chunked.h5"
PHOTOS = "photos/*/*.jpg"


def _create_conversion_job(
    name: str, title: str, arguments: Sequence[str], glob: str, kind: str, level: int | None = None
) -> Job:
    """`level` applies to both runs. By default each uses its fast level, and 0 is no compression."""
    script = build_peer_command(
        "plain.py", kind, f"{{data}}/{glob}", "{output}", str(1 if level is None else level)
    )
    # The script draws its own split and order, so the values cannot be compared.
    check = None if kind in ("everything", "split") else assert_same_examples
    codecs = [create_chunk_inflate_codec(glob)] if glob.endswith(".h5") else []
    codecs.append(create_deflate_codec(level=level) if level else create_deflate_codec())
    runs = [Run("shardmill", arguments), Run("plain script", script, check, _GOALS.get(name, 1))]
    return Job(f"wide-{name}", title, DATA, runs, codecs=codecs)


def _create_cli_job(
    name: str,
    title: str,
    flags: str,
    glob: str = TABLE,
    kind: str = "rows",
    level: int | None = None,
) -> Job:
    paths = "--input", f"{{data}}/{glob}", "--output", "{output}"
    return _create_conversion_job(
        name, title, build_cli_command("convert", *paths, *flags.split()), glob, kind, level
    )


def _create_episode_job(name: str, title: str, glob: str, split: bool = False) -> Job:
    flags, kind = (f"{_ROW} {_SPLIT}", "split") if split else (_ROW, "files")
    return replace(_create_cli_job(name, title, flags, glob, kind), data=EPISODES)


def _create_library_job(mode: str, title: str, kind: str = "rows") -> Job:
    arguments = build_peer_command("interfaces.py", mode, f"{{data}}/{TABLE}", "{output}")
    return _create_conversion_job(mode, title, arguments, TABLE, kind)


def _create_stream_job(name: str, title: str, data: InputSpec) -> Job:
    arguments, script = (
        build_peer_command("readers.py", mode, "{data}", "256", "{output}")
        for mode in ("stream_with_shardmill", "stream_with_h5py")
    )
    runs = [Run("shardmill", arguments), Run("plain script", script, assert_same_totals, goal=1)]
    return Job(f"wide-{name}", title, data, runs, codecs=[create_chunk_inflate_codec("*.h5")])


def _create_check_job(command: str, title: str, flags: str, *codecs: Codec) -> Job:
    arguments = build_cli_command(command, "{data}/dataset", *flags.split())
    script = build_peer_command(
        "plain_checks.py", command, "{data}/dataset", f"{{data}}/{TABLE}", "{output}"
    )
    runs = [Run("shardmill", arguments), Run("plain script", script, goal=1)]
    return Job(
        f"wide-{command}",
        title,
        CONVERTED,
        runs,
        codecs=[create_shard_inflate_codec("dataset"), *codecs],
    )


_ROW = "--sample row"
_SPLIT = "--split train=0.8,test=0.2"
_EVERYTHING = f"{_ROW} --min_nonzero x=0.9 --normalize x:0 {_SPLIT} --shuffle 1"

JOBS = [
    _create_cli_job("auto-chunked", "h5py's own chunks, with shuffle and gzip", _ROW),
    _create_cli_job("contiguous", "a contiguous file", _ROW, "contiguous.h5"),
    _create_cli_job("one-chunk", "a single gzip chunk", _ROW, "one-chunk.h5"),
    _create_cli_job(
        "everything", "a filter, statistics, splits, a shuffle", _EVERYTHING, kind="everything"
    ),
    _create_cli_job("uncompressed", "`--compression none`", f"{_ROW} --compression none", level=0),
    _create_cli_job("level-6", "`--compression_level 6`", f"{_ROW} --compression_level 6", level=6),
    _create_cli_job("ragged", "500,000 ragged rows and strings", _ROW, "ragged.h5", "ragged"),
    _create_cli_job("photos", "20,000 JPEG files in class folders", "", PHOTOS, "photos"),
    _create_episode_job("small-files", "20,000 files of 5 to 35 rows", "contiguous/*.h5"),
    _create_episode_job("small-split", "the same into two splits", "contiguous/*.h5", split=True),
    _create_episode_job("small-gzip", "the same in gzip, into two splits", "gzip/*.h5", split=True),
    _create_library_job("python", "through `shardmill.convert`"),
    _create_library_job("step", "a Python function for each row", "step"),
    _create_library_job("transforms", "through the public PTransforms, on one thread"),
    _create_stream_job("stream-rows", "`shardmill.stream` on the 12 million rows", ROWS),
    _create_stream_job("stream-images", "`shardmill.stream` on the 480,000 images", IMAGES),
    _create_check_job(
        "verify", "`verify --all`, against the source", "--all", create_chunk_inflate_codec(TABLE)
    ),
    _create_check_job("report", "`report` on every record", "--all --output {output}/report.html"),
]
