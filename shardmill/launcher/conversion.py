"""Runs a recipe as `transforms.Convert`, for `shardmill.convert` and for each pipeline's command."""

import errno
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from shardmill import storage
from shardmill.console.progress import ProgressDisplay
from shardmill.console.terminal import print_stdout
from shardmill.core.parallel import get_default_worker_count
from shardmill.core.system_limits import SystemLimitError, translate_limit_error
from shardmill.recipe import Recipe
from shardmill.recipe.loading import apply_flags
from shardmill.runners.beam_import import import_beam
from shardmill.storage.disk_cache import open_cache_file

if TYPE_CHECKING:
    from shardmill.console.summary import Summary
    from shardmill.engine.job_spec import JobSpec
    from shardmill.runners.local import LocalRunner
    from shardmill.runners.runner import Runner

_RESUME_HINT = "Run the same command again to resume: finished shards are kept."
_RESUME_AFTER_REMEDY_HINT = "The next run with the same settings keeps the finished shards."
_REMEDY_BY_ERRNO = {
    errno.EACCES: "Get permission for that path, or use another one.",
    errno.EPERM: "Get permission for that path, or use another one.",
    errno.EROFS: "Choose an --output on a writable file system.",
    errno.ENAMETOOLONG: "Shorten that path, through --output or --name_template.",
    errno.ENOTDIR: "A parent of that path is a file: move it, or use another path.",
    errno.EEXIST: "A file exists where a directory is needed: move it, or use another path.",
    errno.EISDIR: "A directory exists where a file is needed: move it, or use another path.",
    errno.ELOOP: "Repair the symbolic links on that path.",
    errno.EINVAL: "If the file system does not support that name or operation, use another one.",
}
"""For the errors that would recur in the same command."""


def run_command(
    recipe: Recipe, flags: Mapping[str, Any], beam_flags: Sequence[str], **extra_paths: str | None
) -> "Summary | None":
    """Runs `recipe` with `flags` as overrides, and prints the summary if there is one.

    `extra_paths` are the files that the recipe's own code opens on workers, by flag name.
    """
    recipe = apply_flags(recipe, {key: value for key, value in flags.items() if key != "preflight"})
    if flags.get("preflight"):
        import_beam(lean=not beam_flags)
        from shardmill.launcher.preflight import run_preflight

        run_preflight(recipe)
        return None
    if summary := run_recipe(recipe, beam_flags, False, is_command=True, **extra_paths):
        print_stdout(str(summary))
    return summary


def run_recipe(
    recipe: Recipe, beam_flags: Sequence[str], silent: bool, is_command: bool, **paths: str | None
) -> "Summary | None":
    """Returns None if the job was only validated or submitted. `paths` are the `extra_paths`."""
    start_time, progress = time.monotonic(), ProgressDisplay(silent=silent)
    # Imported late, so that --help and usage errors do not wait for the engine.
    from shardmill.console.summary import Summary
    from shardmill.dataset.manifest import find_manifest, load_manifest
    from shardmill.engine.lease import attach_lease
    from shardmill.input_formats.discovery import match_inputs
    from shardmill.recipe.compiler import compile_recipe
    from shardmill.runners.output_lock import supervise_lease

    job = attach_lease(compile_recipe(recipe).validate_inputs())
    job.validate_picklable()
    in_process = recipe.workers == 1 and not is_command
    workers = 0 if in_process else recipe.workers or get_default_worker_count()
    runner = _create_runner(job, beam_flags, workers, is_command, paths)
    if any(map(storage.is_remote, job.inputs.all_globs)):
        open_cache_file()  # Before workers are forked, so that they share it.
    lock = nullcontext() if runner.is_dry_run else supervise_lease(job.lease, runner.is_local)
    with _add_remedy(job.output), lock:
        before = None if runner.is_dry_run else find_manifest(job.output)
        if not runner.run_pipeline(partial(_build_graph, job), progress, recipe):
            return None
        manifest = load_manifest(job.output)
    unmatched = []
    with suppress(storage.DeniedError):  # Remote workers have their own credentials.
        globs = job.inputs.all_globs if recipe.append else []
        unmatched = [glob for glob in globs if not any(match_inputs(glob))]
    output, seconds = str(recipe.output), time.monotonic() - start_time
    resumed_shards = progress.done["resumed"]
    return Summary(output, manifest, before, seconds, resumed_shards, unmatched, recipe.overwrite)


def _create_runner(
    job: "JobSpec", beam_flags: Sequence[str], workers: int, lean: bool, paths: Mapping[str, Any]
) -> "Runner | LocalRunner":
    """Imports Beam only if it has flags to parse. Otherwise the workers start first."""
    if not beam_flags:
        from shardmill.runners.local import LocalRunner
        from shardmill.runners.tasks import prefetch_tasks

        return LocalRunner(workers, lean=lean, prefetch=partial(prefetch_tasks, job))
    from shardmill.runners.runner import Runner

    runner = Runner(beam_flags, workers)
    own = {"root": job.inputs.root, "statistics": job.normalizer.statistics, "output": job.output}
    by_flag = {flag: [path] for flag, path in {**own, **paths}.items() if isinstance(path, str)}
    split_globs = [glob for globs in job.inputs.split_globs.values() for glob in globs]
    runner.validate_job({"input": job.inputs.globs, "split_input": split_globs, **by_flag})
    return runner


def _build_graph(job: "JobSpec", pipeline: Any) -> None:
    from shardmill.transforms.convert import Convert

    pipeline | Convert(job)


@contextmanager
def _add_remedy(output_directory: str) -> Iterator[None]:
    """Advises a plain rerun only for a failure that may be transient."""
    try:
        yield
    except (KeyboardInterrupt, Exception) as error:
        if limit_error := translate_limit_error(error, output_directory):
            message = f"{limit_error} {_RESUME_AFTER_REMEDY_HINT}"
            raise SystemLimitError(limit_error.errno, message) from None
        if isinstance(error, KeyboardInterrupt | OSError):
            error.add_note(_REMEDY_BY_ERRNO.get(getattr(error, "errno", 0), _RESUME_HINT))
        raise
