"""Runs a Beam graph, on this machine or on the runner that Beam's options name."""

# ruff: noqa: E402

import argparse
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

from shardmill.runners.beam_import import import_beam

import_beam()

from apache_beam.io.filesystems import FileSystems
from apache_beam.options import pipeline_options

from shardmill.console.progress import ProgressDisplay
from shardmill.core.errors import UsageError
from shardmill.runners.fn_api import apply_graph
from shardmill.runners.local import LocalRunner

if TYPE_CHECKING:
    from shardmill.runners.remote import Graph, Paths, RemoteRunner

_LOCAL_RUNNER_NAMES = ("direct", "directrunner", "fnapirunner", "switchingdirectrunner")


class ClusterOptions(pipeline_options.PipelineOptions):
    """Beam adds the flags of every subclass to its parser."""

    @classmethod
    def _add_argparse_args(cls, parser: argparse.ArgumentParser) -> None:
        description = "the workers of a Flink or Spark cluster have this machine's paths"
        parser.add_argument("--shared_filesystem", action="store_true", help=description)


def get_beam_parser() -> argparse.ArgumentParser:
    """Returns a parser that has all of Beam's options."""
    parsers: list[argparse.ArgumentParser] = []
    pipeline_options.PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    return parsers[0]


class Runner:
    """`workers` is the number of local processes. With 0, tasks run in this process."""

    def __init__(self, beam_flags: Sequence[str], workers: int) -> None:
        self._workers = workers
        self.options = pipeline_options.PipelineOptions(list(beam_flags))
        name = self.options.view_as(pipeline_options.StandardOptions).runner or "direct"
        self.is_local = name.lower() in _LOCAL_RUNNER_NAMES
        FileSystems.set_options(self.options)
        for flag in (argument.partition("=")[0] for argument in beam_flags):
            if flag.startswith(("--s3_", "--aws_")):  # Ignoring it would send data elsewhere.
                raise UsageError(
                    f"{flag} would have no effect. Set up S3 as for the aws command: with "
                    "AWS_PROFILE, AWS_ENDPOINT_URL, AWS_ACCESS_KEY_ID and the like."
                )
        test_options = self.options.view_as(pipeline_options.TestOptions)
        # Beam treats any string as true, including "false".
        self.is_dry_run = str(test_options.dry_run).lower() not in ("false", "0", "no", "")
        test_options.dry_run = self.is_dry_run
        self._remote: RemoteRunner | None = None
        if not self.is_local:
            from shardmill.runners import remote

            shares_filesystem = self.options.view_as(ClusterOptions).shared_filesystem
            self._remote = remote.RemoteRunner(name, self.options, shares_filesystem)
        elif self.is_dry_run:
            raise UsageError("--dry_run is for DataflowRunner. On this machine, use --preflight.")

    def validate_job(self, paths: "Paths") -> None:
        """Raises if remote workers cannot access `paths`."""
        if self._remote:
            self._remote.validate_job(paths)

    def run_pipeline(
        self, graph: "Graph", progress: ProgressDisplay, code: object = None, threaded: bool = False
    ) -> bool:
        """Returns whether `graph` ran to completion, and was not only validated or submitted.

        Workers receive the user's modules that `code` needs. Local worker processes run only
        `ParallelMap` and shard writes: `threaded` is for a graph of other transforms.
        """
        if self._remote:
            return self._remote.run_pipeline(partial(apply_graph, graph), code)
        return LocalRunner(self._workers, self.options).run_pipeline(
            graph, progress, code, threaded
        )
