"""Writes DIR/report.html: sample counts, rejections, feature statistics and thumbnails."""

from shardmill import storage
from shardmill.beam_pipelines.recorded_recipes import load_recorded_recipe
from shardmill.console.progress import show_progress
from shardmill.console.terminal import print_stdout
from shardmill.core.errors import UsageError
from shardmill.dataset.manifest import REPORT, load_readable_manifest
from shardmill.dataset.side_files import list_side_file_problems
from shardmill.engine.migration import migrate_for_reading
from shardmill.launcher.arguments import Parser
from shardmill.recipe.compiler import compile_recipe
from shardmill.report.page import render_report
from shardmill.report.rejections import list_reasons
from shardmill.verification.integrity import raise_problems
from shardmill.verification.replay import SourceReplay


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill report", description=__doc__)
    add = parser.add_argument
    add("dataset", metavar="DIR", help="the dataset's directory")
    add("--all", action="store_true", help="measure every record, not at most 512 MB of each split")
    add("--root", metavar="DIR", help="the current source root, for thumbnails of rejected samples")
    add("--output", metavar="FILE.html", help="write the page here instead")
    flags = parser.parse_args(argv)
    directory = storage.make_absolute(flags.dataset)
    manifest = load_readable_manifest(directory)
    path = flags.output or storage.join_path(flags.dataset, REPORT)
    if not path.lower().endswith((".html", ".htm")):  # Prevents overwriting data by mistake.
        raise UsageError(f"--output is {path}, and must name a file that ends in .html.")
    raise_problems(directory, list(list_side_file_problems(directory, manifest)))
    recipe = load_recorded_recipe(directory, manifest, steps=False) if manifest.features else None
    root = storage.make_absolute(flags.root) if flags.root else None
    # The manifest of a local dataset must not cause network access without --root.
    may_read = root or storage.is_remote(directory) or not storage.is_remote(manifest.inputs.root)
    migrated = migrate_for_reading(directory, manifest, root)
    replay = (
        SourceReplay(directory, migrated, compile_recipe(recipe), root)
        if recipe and may_read
        else None
    )
    reasons = list_reasons(directory, manifest, replay)
    with show_progress() as context:
        page = render_report(directory, manifest, reasons, flags.all, context)
    storage.write_bytes(storage.make_absolute(path), page)
    print_stdout(f"Wrote {path}")
    return 0
