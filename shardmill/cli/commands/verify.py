"""Checks a dataset: checksums, counts, features, missing and stray shards, and leaks."""

import shlex
from argparse import Namespace
from collections.abc import Iterator
from typing import TYPE_CHECKING

from shardmill import storage
from shardmill.console.progress import show_progress
from shardmill.console.summary import merge_similar_notes
from shardmill.console.terminal import print_stdout
from shardmill.core.batch import classify_note
from shardmill.core.errors import UsageError
from shardmill.core.units import format_count, format_size
from shardmill.dataset.manifest import load_readable_manifest
from shardmill.launcher.arguments import Parser
from shardmill.verification.integrity import VerificationResult, raise_problems, verify_dataset

if TYPE_CHECKING:
    from shardmill.verification.source_comparison import Comparison

SAMPLE_SIZE = 100


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill verify", description=__doc__)
    add = parser.add_argument
    add("dataset", metavar="DIR", help="the dataset's directory")
    source_help = f"compare {SAMPLE_SIZE} records with the source files"
    add("--source", action="store_true", help=source_help)
    add("--all", action="store_true", help="compare every record with the source files")
    add("--root", metavar="DIR", help="where the source files are now, if they have moved")
    add("--recipe", metavar="FILE", help="the recipe, if it has Python steps of your own")
    flags = parser.parse_args(argv)
    directory = storage.make_absolute(flags.dataset)
    with_source = flags.source or flags.all or flags.root or flags.recipe
    comparison = _create_comparison(directory, flags) if with_source else None
    with show_progress() as context:
        result = verify_dataset(directory, context)
        count = result.manifest.written if flags.all else min(SAMPLE_SIZE, result.manifest.written)
        if comparison:
            comparison.context = context
            raise_problems(directory, list(comparison.find_problems(count)))
    print_stdout("\n  ".join(_format_result(flags.dataset, result, count if comparison else None)))
    return 0


def _format_result(name: str, result: VerificationResult, compared: int | None) -> Iterator[str]:
    manifest = result.manifest
    size = format_size(sum(shard.size for shard in manifest.shards))
    records = format_count(manifest.written, "record")
    shards = format_count(len(manifest.shards), "shard")
    yield f"{name} is sound: {records} in {shards} ({size})."
    yield f"Checksums{', features' if manifest.features else ''} and counts match the manifest."
    if result.grouped_by:
        splits = ", ".join(manifest.splits)
        yield f"Grouped by {result.grouped_by}, nothing leaks between {splits}."
        if (group_by := manifest.recipe.get("group_by")) not in (None, result.grouped_by):
            yield f"Note: '{group_by}' is not stored, so its grouping was not checked."
    if compared is not None:
        yield f"Compared {compared:,} of {records} with the source files, and found no difference."
        # The notes describe the data that deleting the source files would lose.
        if manifest.rejected:
            rejected = format_count(manifest.rejected, "rejected sample")
            yield f"Note: only the source files hold the {rejected}."
        notes = {text: n for text, n in manifest.notes.items() if classify_note(text).is_omission}
        yield from (f"Note: the conversion {n.rstrip('.')}." for n in merge_similar_notes(notes))
    elif manifest.is_readable and manifest.pipeline != "preprocess":
        yield "The source files were not read: --source compares some records, --all every one."


def _create_comparison(directory: str, flags: Namespace) -> "Comparison":
    from shardmill.beam_pipelines.recorded_recipes import load_recorded_recipe
    from shardmill.engine.migration import validate_python_version
    from shardmill.recipe import load_recipe
    from shardmill.recipe.compiler import compile_recipe
    from shardmill.verification.source_comparison import Comparison
    from shardmill.verification.version_1 import validate_version_1

    manifest = load_readable_manifest(directory)
    if manifest.pipeline == "preprocess":
        raise UsageError(
            f"{directory} was made from another dataset, not from source files. "
            f"Check that one: shardmill verify {shlex.quote(manifest.inputs.root)} --source"
        )
    root = storage.make_absolute(flags.root) if flags.root else manifest.inputs.root
    if manifest.copied:
        return Comparison(directory, manifest, None, root)
    path = flags.recipe
    recipe = load_recipe(path) if path else load_recorded_recipe(directory, manifest)
    if recipe is None:
        raise UsageError(
            f"{directory} was made with Python code, which a manifest does not hold. "
            "Give the recipe that made it, with --recipe FILE.py."
        )
    job = compile_recipe(recipe)
    validate_python_version(directory, manifest, job.description.get("steps", ()))
    return Comparison(directory, validate_version_1(directory, manifest, job, root), job, root)
