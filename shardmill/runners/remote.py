"""Submits a graph to Dataflow or another Beam runner, and waits for the job."""

import contextlib
import copy
import hashlib
import logging
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import override

import apache_beam as beam
from apache_beam.options import pipeline_options as views
from apache_beam.runners.portability.portable_runner import PortableRunner
from apache_beam.runners.runner import PipelineResult, PipelineState, create_runner

from shardmill import storage
from shardmill.console.terminal import print_stderr
from shardmill.core import errors
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.runners import job_server
from shardmill.runners.errors import JobFailedError
from shardmill.runners.wheel_builder import stage_wheel

Graph = Callable[[beam.Pipeline], object]
Paths = Mapping[str, Sequence[str]]
"""The paths that workers read and write, by flag name."""

_IN_PROCESS_RUNNERS = {"BundleBasedDirectRunner", "PrismRunner"}
"""Their workers are threads of the launcher, unless --environment_type says otherwise."""
_SHARDMILL_ERROR = re.compile(r"(?s).*shardmill\.core\.errors\.\w+: (.*?)(?: \[while running '|\Z)")
_GCS_PATH = re.compile(r"gs://[a-z0-9][-_a-z0-9.]+[a-z0-9]/[^\r\n]*")
_STATUS_MESSAGE = re.compile(
    "Created job with id|To access the Dataflow|Job .* is in state|Job state changed to (?!STOP)"
)
"""Airflow finds the job by the first of these. STOPPED is the state of a job that has not started."""


class RemoteRunner:
    """Validates options and paths before submission, since a job takes minutes to start."""

    def __init__(self, name: str, options: views.PipelineOptions, shares_filesystem: bool) -> None:
        self._options, self._extras = options, set[str]()
        self._cloud = options.view_as(views.GoogleCloudOptions)
        if "dask" in name.lower():
            problem = "Beam's Dask runner skips parts of a graph and reports success."
            raise UsageError(f"{problem} Use another.")
        try:
            self._beam_runner = create_runner(name)
        except (ValueError, ImportError, AttributeError):
            hint = errors.format_suggestion(name, views.StandardOptions.KNOWN_RUNNER_NAMES)
            raise UsageError(f"--runner: Beam cannot load '{name}'.{hint}") from None
        self._name = type(self._beam_runner).__name__
        self._is_dataflow = "Dataflow" in self._name
        default_environment = "LOOPBACK" if self._name in _IN_PROCESS_RUNNERS else None
        environment = options.view_as(views.PortableOptions).environment_type or default_environment
        self._is_in_process = environment == "LOOPBACK" and not self._is_dataflow
        self._shares_disk = self._is_in_process or (shares_filesystem and not self._is_dataflow)
        self._is_dry_run = bool(options.view_as(views.TestOptions).dry_run)
        if self._is_dry_run and not self._is_dataflow:
            raise UsageError(f"{self._name} has no dry run, and would run the job.")
        if self._is_dataflow:
            self._validate_dataflow_options()

    def _validate_dataflow_options(self) -> None:
        examples = {"project": "ID", "region": "us-central1", "temp_location": "gs://BUCKET/tmp"}
        if missing := [f"--{k}={v}" for k, v in examples.items() if not getattr(self._cloud, k)]:
            raise UsageError(f"{self._name} needs more options. Add {' '.join(missing)}.")
        if self._options.view_as(views.StandardOptions).streaming:
            raise UsageError("Leave out --streaming: such a job would retry a failure for ever.")
        for name in ("temp_location", "staging_location"):
            path = getattr(self._cloud, name)
            # Beam would create a bucket of its own if the path is invalid.
            if path and not _GCS_PATH.fullmatch(path):
                raise UsageError(f"--{name}: expected gs://BUCKET/DIR, found '{path}'.")
        try:
            import google.cloud.dataflow_v1beta3  # noqa: F401
        except ImportError:
            raise errors.create_missing_extra_error(self._name, "gcp") from None

    def validate_job(self, paths: Paths) -> None:
        flag_paths = [(flag, path) for flag in paths for path in paths[flag]]
        local = [f"  --{flag} {path}\n" for flag, path in flag_paths if not storage.is_remote(path)]
        if local and not self._shares_disk:
            hint = "" if self._is_dataflow else ", or add --shared_filesystem if they mount these"
            raise UsageError(
                f"The workers of {self._name} cannot see this machine's disk:\n{''.join(local[:10])}"
                f"Use paths that start with gs:// or s3://{hint}."
            )
        remote_paths = [path for _, path in flag_paths if storage.is_remote(path)]
        for prefix, extra in (("s3://", "aws"), ("gs://", "gcp")):
            if any(path.startswith(prefix) for path in remote_paths):
                self._extras.add(extra)
        if self._is_dataflow and not self._cloud.job_name:
            # Dataflow runs one job of a name at a time, which makes this a lock on the output.
            # The DAG and the template's script, which do not import shardmill, make the same name.
            output = "".join(paths.get("output", ())).encode()
            self._cloud.job_name = f"shardmill-{hashlib.sha256(output).hexdigest()[:12]}"
        buckets = {"/".join(path.split("/")[:3]) for path in remote_paths}
        for bucket in () if self._is_dry_run else sorted(buckets):
            # The workers have their own credentials.
            with contextlib.suppress(storage.DeniedError):
                storage.is_directory(bucket)

    def run_pipeline(self, graph: Graph, code: object) -> bool:
        if self._is_dataflow and not self._is_dry_run:
            # Beam would retry a missing bucket for many minutes.
            storage.is_directory(self._cloud.staging_location or self._cloud.temp_location)
        with tempfile.TemporaryDirectory(prefix="shardmill-") as directory, _forward_beam_logs():
            options = copy.deepcopy(self._options)
            setup = options.view_as(views.SetupOptions)
            # For Dataflow, Beam would by default pickle the whole main module as well.
            setup.save_main_session = bool(setup.save_main_session)
            if isinstance(self._beam_runner, PortableRunner):
                job_server.prepare_submission(options)
            if not self._is_in_process:
                stage_wheel(code, self._extras, options, Path(directory))
            try:
                pipeline = beam.Pipeline(self._beam_runner, options)
            except ValueError as error:
                raise UsageError(str(error).partition(": \n")[2] or str(error)) from None
            graph(pipeline)
            with self._translate_errors("did not take the job", ShardmillError):
                result = pipeline.run()
            if message := self._get_detach_message():
                print_stderr(message)
                return False
            with self._translate_errors("reports that the job failed", JobFailedError):
                self._wait_for_job(result)
        return True

    def _wait_for_job(self, result: PipelineResult) -> None:
        try:
            state = result.wait_until_finish()
        except Exception as error:
            if self._is_dataflow and type(error).__name__ != "DataflowRuntimeException":
                raise ShardmillError(
                    f"Lost touch with the job {self._cloud.job_name} ({error}). It may still be "
                    "running: look in Dataflow's console. The dataset is complete when the job is."
                ) from error
            if not self._is_dataflow:
                job_server.raise_cluster_error(result, error)
            raise
        if state not in (PipelineState.DONE, None):
            raise JobFailedError(f"The job ended in the state {state}.")

    def _get_detach_message(self) -> str | None:
        if self._is_dry_run:
            return "The options and the graph are valid. This was a dry run: nothing was submitted."
        if self._cloud.template_location:  # A Flex Template's job starts when its launcher ends.
            return f"Left the job for Dataflow in {self._cloud.template_location}."
        if self._options.view_as(views.StandardOptions).no_wait_until_finish:
            return "Submitted the job. The dataset is complete when its manifest.json is written."
        return None

    @contextlib.contextmanager
    def _translate_errors(self, failure: str, error_type: type[ShardmillError]) -> Iterator[None]:
        try:
            yield
        except ShardmillError:
            raise
        except KeyboardInterrupt as interrupt:
            note = f"A job that was submitted runs on until you cancel it in {self._name}."
            interrupt.add_note(note)
            raise
        except Exception as error:  # Each runner has its own exception types.
            if re.search("already (an )?active job named", str(error)):
                # Beam's advice is to choose another name, which would let two jobs write at once.
                raise ShardmillError(
                    f"The job {self._cloud.job_name} is still running, and two jobs must not share "
                    "an output. Wait for it, or cancel it in Dataflow."
                ) from error
            match = _SHARDMILL_ERROR.match(str(error))
            message = match[1].strip() if match else str(error).strip() or type(error).__name__
            raise error_type(f"{self._name} {failure}: {message}") from error


class _StatusLogHandler(logging.Handler):
    """Prints job status messages and warnings. Errors are omitted, since the exception repeats them."""

    @override
    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        is_warning = record.levelname == "WARNING" and not text.startswith("The .whl package")
        if is_warning or _STATUS_MESSAGE.match(text):
            print_stderr(text)


@contextlib.contextmanager
def _forward_beam_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("apache_beam"), _StatusLogHandler()
    level, propagate = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    logger.propagate = False
    logging.root.addFilter(job_server.filter_job_error)
    try:
        yield
    finally:
        logger.setLevel(level)
        logger.removeHandler(handler)
        logger.propagate = propagate
        logging.root.removeFilter(job_server.filter_job_error)
