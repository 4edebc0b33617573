"""Flags that set the `Recipe` field of the same name. `split_input` sets `split_inputs`."""

from functools import partial
from typing import NamedTuple


class Flag(NamedTuple):
    section: str
    """The heading in `--help`. Empty for the flags that come first."""
    metavar: str | None
    """None for a boolean flag."""
    help: str
    action: str | None = None
    """How argparse combines repetitions. By default the flag takes one value."""


PathFlag = partial(Flag, "")
SampleFlag = partial(Flag, "samples")
TableFlag = partial(Flag, "tables")
ValueFlag = partial(Flag, "values")
ShardFlag = partial(Flag, "shards")
SplitFlag = partial(Flag, "splits and order")
RunFlag = partial(Flag, "running")

FLAGS = {
    "input": PathFlag("GLOB", "files, directories or globs", "extend"),
    "split_input": PathFlag("SPLIT=GLOB", "or the files of one split; repeats", "append"),
    "keep_splits": PathFlag(
        "A,B", "keep the splits that directories, files or groups of these names hold", "join"
    ),
    "output": PathFlag("DIR", "the dataset's directory"),
    "sample": SampleFlag("row|file|directory|group|dataset|tile|window", "what one sample is"),
    "axis": SampleFlag("N", "the axis that rows lie along (0)"),
    "features": SampleFlag("A,B", "the arrays to keep; by default all that fit", "join"),
    "within": SampleFlag("GLOB", "the groups to take samples from, such as '/data/demo_*'"),
    "attrs": SampleFlag("A,B", "attributes to keep as features", "join"),
    "tile": SampleFlag("N,N", "the size of a tile"),
    "stride": SampleFlag("N,N", "the step between tiles; by default their size"),
    "edge": SampleFlag("drop|pad|keep", "what becomes of tiles or windows that reach past the end"),
    "concat": SampleFlag(None, "let windows extend into adjacent files"),
    "decode": SampleFlag(
        None, "turn PNG and JPEG files into pixels; --decode=False also leaves netCDF values packed"
    ),
    "image_mode": SampleFlag(
        "rgb|rgba|gray|index",
        "decode images to this mode; by default --decode takes that of the majority",
    ),
    "delimiter": TableFlag("CHAR|tab|space", "by default the one that the rows imply"),
    "column_names": TableFlag("A,B", "name the columns, or replace the header", "join"),
    "header_row": TableFlag("N", "the row of the column names, from 1; 0 if there is none"),
    "decimal_mark": TableFlag(".|,", "for numbers such as 1,234"),
    "text_encoding": TableFlag("NAME", "such as cp1252; by default UTF-8"),
    "normalize": ValueFlag(
        "X[:AXIS|:all]", "z-score X: whole, along an axis, or per element", "append"
    ),
    "statistics": ValueFlag("DIR", "normalise with an earlier dataset's statistics"),
    "records_per_shard": ShardFlag("N", "put this many records in each shard"),
    "num_shards": ShardFlag("N", "or make this many shards for each split"),
    "shard_size": ShardFlag("SIZE", "or make shards of about this size before compression (256MB)"),
    "format": ShardFlag("tfrecord|parquet", "the file format of the shards (tfrecord)"),
    "compression": ShardFlag("gzip|none", "by default gzip, or zstd for Parquet"),
    "compression_level": ShardFlag("1-9", "smaller and slower than the default, from 3 on"),
    "name_template": ShardFlag("TEXT", "such as {split}-{index:05d}-of-{count:05d}.tfrecord.gz"),
    "root": SplitFlag("DIR", "the directory that samples' keys are relative to"),
    "split": SplitFlag(
        "NAME=SHARE,...", "such as train=0.8,test=0.2; by default all is train", "join"
    ),
    "split_by": SplitFlag("hash|order", "order cuts contiguous ranges, for time series"),
    "group_by": SplitFlag(
        "NAME", "what stays in one split: sample, file, group, a feature or an attribute"
    ),
    "shuffle": SplitFlag("SEED", "shuffle exactly, with this seed"),
    "max_invalid": RunFlag("N|P%", "how many unreadable or malformed samples to set aside (0)"),
    "limit": RunFlag("N", "take only the first N samples, for a trial"),
    "workers": RunFlag("N", "by default, as many as the CPU and memory limits allow"),
    "overwrite": RunFlag(None, "replace a dataset that has other inputs or settings"),
    "append": RunFlag(None, "add what is new to the dataset"),
}
