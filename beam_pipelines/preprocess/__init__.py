"""Runs a tf.Transform `preprocessing_fn` over a dataset, analysing its training split alone."""

import hashlib
import os
import textwrap
import time
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shardmill import storage
from shardmill.api import convert
from shardmill.console.progress import show_progress
from shardmill.console.terminal import print_stdout
from shardmill.core.errors import ShardmillError, UsageError, create_output_exists_error
from shardmill.core.parallel import get_default_worker_count
from shardmill.core.tuning import TUNING
from shardmill.core.units import format_size
from shardmill.dataset.manifest import MANIFEST, find_manifest
from shardmill.engine.checkpoints import WORK_DIRECTORY
from shardmill.engine.naming import TRAIN
from shardmill.export import directories
from shardmill.export.transformed import TransformedSource, format_op_error, read_transform_files
from shardmill.launcher.arguments import PipelineParser
from shardmill.loaders.dataset import Dataset
from shardmill.recipe import Recipe
from shardmill.recipe.loading import apply_flags
from shardmill.runners.output_lock import lock_output
from shardmill.sources.base import SOURCES

if TYPE_CHECKING:
    from shardmill.export.tft import ServingTransform

_UNSUPPORTED_FLAGS = "format split group_by split_by root max_invalid limit preflight append"
_DETACHING_FLAGS = frozenset(["--dry_run", "--no_wait_until_finish", "--template_location"])


def main(argv: list[str]) -> int:
    start_time = time.monotonic()
    flags, beam_flags = _parse_flags(argv)
    directories.require_tft("preprocess", argv)
    dataset, module_path = _open_training_split(flags.pop("input")), flags.pop("module_file")
    preprocessed_inputs = bool(flags.pop("preprocessed_inputs", False))
    recipe = apply_flags(_build_recipe(dataset), flags)
    if storage.make_absolute(flags["output"]) == dataset.directory:
        raise UsageError("--output is the dataset that is being read. Choose another directory.")
    serving = _build_serving_transform(dataset, preprocessed_inputs)
    source = _build_transformed_source(module_path, dataset, serving, recipe, beam_flags)
    transform = source.transform
    recipe = recipe.updated(source=source, side_files=lambda _: read_transform_files(transform))
    if summary := convert(recipe, beam_options=beam_flags):
        with lock_output(storage.make_absolute(summary.output)):
            storage.delete_tree(_get_work_directory(recipe))
        print_stdout(str(replace(summary, seconds=time.monotonic() - start_time)))
    print_stdout(f"  For serving: tft.TFTransformOutput({flags['output']!r})")
    if not serving.is_identity or serving.steps.notes:
        print_stdout(textwrap.indent("\n".join(serving.describe_inputs()), "  "))
    for name in source.doubles:
        as_bytes = ", so serving takes its little-endian bytes" if serving.is_identity else ""
        print_stdout(
            f"  Note: float32 would blur '{name}'{as_bytes}. "
            "tft.bucketize and tft.scale_to_0_1 round to float32: subtract an offset first."
        )
    return 0


def _parse_flags(argv: list[str]) -> tuple[dict[str, Any], list[str]]:
    parser = PipelineParser("preprocess", __doc__)
    add = parser.add_argument
    add("--input", required=True, metavar="DIR", help="the dataset to read")
    add("--module_file", required=True, metavar="FILE.py", help="defines preprocessing_fn(inputs)")
    add("--output", required=True, metavar="DIR", help="for the new dataset and its transform_fn")
    add(directories.PREPROCESSED_FLAG, action="store_true", help=directories.PREPROCESSED_HELP)
    min_size = format_size(TUNING.min_parallel_preprocess_bytes)
    workers_help = f"by default 1 below {min_size} of shards, else all cores"
    parser.add_shared_flags(without=_UNSUPPORTED_FLAGS.split(), workers=workers_help)
    flags, beam_flags = parser.parse_flags(argv)
    if detaching_flags := _DETACHING_FLAGS & {flag.partition("=")[0] for flag in beam_flags}:
        reason = "it is two jobs, and the second needs the result of the first"
        raise UsageError(f"preprocess cannot take {min(detaching_flags)}: {reason}.")
    if not os.path.isfile(flags["module_file"]):  # Before the slow import of TensorFlow.
        raise UsageError(f"{flags['module_file']}: there is no such file.")
    return flags, beam_flags


def _open_training_split(path: str) -> Dataset:
    directory = storage.make_absolute(path)
    manifest = directories.load_manifest_with_features(directory)
    if TRAIN not in manifest.splits:
        splits = ", ".join(manifest.splits)
        raise UsageError(f"{directory} has no split named '{TRAIN}' to analyse, only {splits}.")
    return Dataset(directory, manifest, TRAIN)


def _build_recipe(dataset: Dataset) -> Recipe:
    """Returns a recipe whose inputs are the shards of all the dataset's splits."""
    shards: dict[str, list[str]] = {}
    for shard in dataset.manifest.shards:
        shards.setdefault(shard.split, []).append(storage.join_path(dataset.directory, shard.name))
    size = sum(shard.size for shard in dataset.manifest.shards)
    workers = 1 if size < TUNING.min_parallel_preprocess_bytes else None
    recipe = Recipe(pipeline="preprocess", root=dataset.directory, workers=workers)
    return recipe.updated(split_inputs=shards)


def _get_work_directory(recipe: Recipe) -> str:
    return storage.join_path(storage.make_absolute(str(recipe.output)), WORK_DIRECTORY, "transform")


def _build_serving_transform(dataset: Dataset, is_prepared: bool) -> "ServingTransform":
    """Returns the transform from a request to the features of `dataset`, as `preprocessing_fn` takes them."""
    from shardmill.export.serving_steps import plan_serving_steps

    directory, manifest = dataset.directory, dataset.manifest
    with show_progress() as context:
        steps = plan_serving_steps(directory, manifest, context, preprocessed_inputs=is_prepared)

    from shardmill.export.raw_features import RawFeatures, list_float64_features
    from shardmill.export.tft import ServingTransform

    outputs = RawFeatures.from_fields(dataset.features, list_float64_features(dataset))
    return ServingTransform.from_dataset(directory, manifest, steps, outputs)


def _build_transformed_source(
    module_path: str, dataset: Dataset, serving: "ServingTransform", recipe: Recipe, argv: list[str]
) -> TransformedSource:
    """Analyses the dataset with the Beam flags `argv`, unless an earlier run has."""
    from shardmill.export.module_file import ModuleFile

    module = ModuleFile.from_path(module_path, serving.outputs)
    # The suffix invalidates a result of release 0.1.0 whose transform_fn lacks the dataset's steps.
    suffix = b"" if serving.is_identity else b"composed"
    # As stored, since serialising it again would add the keys of later format versions.
    manifest_bytes = storage.read_bytes(storage.join_path(dataset.directory, MANIFEST))
    digest = hashlib.sha256(module.code + manifest_bytes + suffix).hexdigest()[:16]
    output, work_directory = storage.make_absolute(str(recipe.output)), _get_work_directory(recipe)
    previous = find_manifest(output)
    transform = storage.join_path(work_directory, digest)
    if previous and not recipe.overwrite:
        source = previous.recipe.get("source", {}).get(SOURCES.find_name(TransformedSource), {})
        if source.get("digest") != digest:
            difference = "other code, another input, or a transform_fn without its steps"
            raise create_output_exists_error(output, difference)
        transform = output
    # Analysis may not give the same bits twice, so a resumed run must keep the first result.
    elif not storage.file_exists(f"{transform}.done"):
        with lock_output(output):
            storage.delete_tree(work_directory)
            files = _run_analysis(module.function, dataset, serving, recipe, argv)
            for name, data in files.items():
                storage.write_bytes(storage.join_path(transform, name), data)
            storage.write_bytes(f"{transform}.done", b"")
    return TransformedSource(
        dataset=dataset.directory,
        digest=digest,
        transform=transform,
        unchanged=module.unchanged,
        doubles=serving.outputs.doubles,
    )


def _run_analysis(
    function: Any, dataset: Dataset, serving: "ServingTransform", recipe: Recipe, argv: list[str]
) -> dict[str, bytes]:
    from shardmill.beam_pipelines.preprocess.analysis import analyze_dataset, prepend_transform
    from shardmill.runners.runner import Runner

    runner = Runner(argv, recipe.workers or get_default_worker_count())
    runner.validate_job({"input": [dataset.directory], "output": [str(recipe.output)]})
    shared = None if runner.is_local else storage.join_path(_get_work_directory(recipe), "analysis")
    if shared and shared.startswith("s3://"):
        raise UsageError("tf.Transform's workers cannot write to s3://. Use gs://, or run locally.")
    try:
        files = analyze_dataset(
            function, serving.outputs, runner, dataset.shards, dataset.features, shared
        )
    except (ShardmillError, OSError):
        raise
    except Exception as error:  # tf.Transform raises many types for errors in `function`.
        detail = format_op_error(error)
        raise ShardmillError(f"The analysis of preprocessing_fn failed: {detail}") from None
    return files if serving.is_identity else prepend_transform(serving, files)
