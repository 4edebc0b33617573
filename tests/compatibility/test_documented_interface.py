"""The flags and Python names that the docs of release 0.1.0 describe. Additions are allowed."""

import importlib
import inspect
import pkgutil
import re

import pytest

import shardmill
from shardmill.cli import COMMANDS
from tests.compatibility.restoring import FIXTURES_DIRECTORY

SHARD_FLAGS = (
    "--records_per_shard --num_shards --shard_size --compression --compression_level "
    "--name_template --shuffle --workers --overwrite --input --output"
)
SPLIT_FLAGS = "--split --group_by --split_by --root"
RUN_FLAGS = "--limit --preflight --append"

FLAGS = {
    "demo": "--output",
    "convert": f"{SHARD_FLAGS} {SPLIT_FLAGS} {RUN_FLAGS} --max_invalid --recipe --split_input "
    "--keep_splits --sample --axis --features --within --attrs --tile --stride --edge --decode "
    "--min_nonzero --normalize --statistics",
    "init": "--sample --within --tile --edge",
    "scenes": f"{SHARD_FLAGS} {SPLIT_FLAGS} {RUN_FLAGS} --max_invalid --mean",
    "calorimeter": f"{SHARD_FLAGS} {SPLIT_FLAGS} {RUN_FLAGS} --max_invalid -c --config_file",
    "pose": f"{SHARD_FLAGS} {RUN_FLAGS} --max_invalid --depth_dtype",
    "gqn": f"{RUN_FLAGS} --base_dir --dataset -m --mode -b --batch_size -n --first_n --max_scenes "
    "--min_scenes --tensors --output --compression_level --max_invalid --workers --overwrite",
    "reshard": f"{SHARD_FLAGS} {SPLIT_FLAGS} {RUN_FLAGS}",
    "pyramid": "--config_file --set --output --workers --preflight --overwrite",
    "preprocess": f"{SHARD_FLAGS} --module_file",
    "inspect": "--json --all",
    "verify": "--source --all --root --recipe",
    "report": "--all --root --output",
    "export": "--output",
}

RECIPE_KEYS = (
    "sample, axis, features, within, attrs, tile, stride, edge, pattern, decode, input, "
    "split_inputs, root, order, steps, fixed_shapes, max_invalid, limit, split, keep_splits, "
    "split_by, group_by, shuffle, normalize, statistics, output, encodings, records_per_shard, "
    "num_shards, shard_size, compression, compression_level, name_template, workers, overwrite, "
    "append"
)
LOADER_OPTIONS = "shuffle, epoch, rank, world_size, drop_last"

SIGNATURES = {  # Parameters before the * are positional, in that order.
    "shardmill:convert": "recipe, *, beam_options, progress, output, workers",
    "shardmill:open": "path, split",
    "shardmill:stream": "recipe, split",
    "shardmill:load_recipe": "path",
    "shardmill:Recipe": f"*, {RECIPE_KEYS}",
    "shardmill:Invalid": "reason, detail",
    "shardmill:Slice": "feature, index",
    "shardmill:Transpose": "feature, axes",
    "shardmill:Reshape": "feature, shape",
    "shardmill:Cast": "feature, dtype",
    "shardmill:Rename": "feature, to",
    "shardmill:Drop": "feature",
    "shardmill:MinNonzero": "feature, share",
    "shardmill:Finite": "feature",
    "shardmill:InRange": "feature, bounds",
    "shardmill:ExpectDtype": "feature, dtypes",
    "shardmill:ExpectShape": "feature, shape",
    "shardmill:ExpectFinite": "feature",
    "shardmill:Filter": "function, reason",
    "shardmill:Map": "function",
    "shardmill:FlatMap": "function",
    "shardmill:MapBatch": "function",
    "shardmill.transforms:ReadSamples": "input, *, sample",
    "shardmill.transforms:ComputeStatistics": "normalize",
    "shardmill.transforms:Normalize": "normalize, statistics",
    "shardmill.transforms:EncodeExamples": "encodings, varying",
    "shardmill.transforms:WriteToTFRecord": "*, compression_level",
    "shardmill.transforms:Convert": "recipe",
    "shardmill.beam_pipelines.calorimeter:recipe": "config",
    "shardmill.beam_pipelines.calorimeter:tf_dataset": "config, split",
}

LOADER_SIGNATURES = {
    "batches": f"size, *, pad, {LOADER_OPTIONS}",
    "tf": f"batch_size, *, as_tuple, {LOADER_OPTIONS}",
    "torch": f"batch_size, *, as_tuple, pad, {LOADER_OPTIONS}",
}

OTHER_NAMES = [
    "shardmill:Dataset",
    "shardmill:ShardmillError",
    "shardmill:UsageError",
    "shardmill.transforms:StatisticsFn",
    "shardmill.transforms:ReadSamples.with_rejections",
    "shardmill.transforms:FilterSamples.with_rejections",
    "shardmill.transforms:ApplySteps.with_rejections",
]

ROWS_DIRECTORY = FIXTURES_DIRECTORY / "unchanged/rows"


def assert_accepts(function, parameters):
    """Asserts that `function` takes `parameters` by position and by name, and requires no other."""
    positional, _, keyword_only = (re.findall(r"\w+", part) for part in parameters.partition("*"))
    signature = inspect.signature(function)
    assert list(signature.parameters)[: len(positional)] == positional
    bind = signature.bind_partial if "args" in signature.parameters else signature.bind
    bind(*positional, **dict.fromkeys(keyword_only))
    bind(**dict.fromkeys(positional + keyword_only))


@pytest.mark.parametrize("command", FLAGS)
def test_command_keeps_its_flags(command, capsys):
    module = importlib.import_module(f"shardmill.{COMMANDS[command][0]}.{command}")
    with pytest.raises(SystemExit):
        module.main(["--help"])
    declarations = re.findall(r"(?m)^  (-\S+(?: \S+)*)", capsys.readouterr().out)
    flags = re.findall(r"(?<!\S)--?\w+", " ".join(declarations))
    assert set(FLAGS[command].split()) <= set(flags)


@pytest.mark.parametrize("name", SIGNATURES)
def test_callable_keeps_its_parameters(name):
    target = pkgutil.resolve_name(name)
    assert_accepts(target, SIGNATURES[name])


@pytest.mark.parametrize("name", OTHER_NAMES)
def test_name_is_importable(name):
    assert callable(pkgutil.resolve_name(name))


def test_dataset_keeps_its_members():
    dataset = shardmill.open(ROWS_DIRECTORY / "output", "train")
    for method, parameters in (LOADER_SIGNATURES | {"source": "index"}).items():
        assert_accepts(getattr(dataset, method), parameters)
    attributes = [
        (dataset.features["x"], {"dtype", "shape", "encoding"}),
        (dataset.statistics["x"], {"mean", "count", "non_finite", "std", "min", "max"}),
        (dataset.source(0), {"file", "path", "row"}),
        (dataset.manifest, {"found", "filtered", "invalid", "notes"}),
        (dataset.manifest.inputs, {"root"}),
    ]
    for value, expected_names in attributes:
        assert expected_names <= set(dir(value))


def test_stream_keeps_its_members():
    stream = shardmill.stream({"input": str(ROWS_DIRECTORY / "input"), "sample": "row"})
    for method, parameters in LOADER_SIGNATURES.items():
        assert_accepts(getattr(stream, method), parameters)
    assert len(list(stream.batches(8, repeat=2))) == 4
    assert stream.tally.found == 16
