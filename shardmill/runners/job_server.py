"""Defaults and error messages for the runners that have a Beam job server: Flink, Spark and Prism."""

import logging
import re
from typing import Any

import grpc  # type: ignore[import-untyped]
from apache_beam.options.pipeline_options import PipelineOptions, PortableOptions

from shardmill.core.errors import ShardmillError
from shardmill.runners.errors import JobFailedError

_DEFAULT_CONNECT_TIMEOUT_SECONDS = 20
_WORKER_IDLE_MILLISECONDS = 60_000
_EXPLANATION_BY_PATTERN = {
    "JobSubmissionException|Failed to submit JobGraph": (
        "The job server could not submit the job to the cluster. Check that Flink's job manager is "
        "running, and that the job server's --flink-master is its REST address."
    ),
    "NoResourceAvailableException": (
        "The cluster has too few free task slots. Start more task managers, or lower --parallelism."
    ),
    "Process died with exit code|No client connected within timeout": (
        "An SDK worker did not start. Check --environment_type and its options, and the task "
        "manager's log."
    ),
    # A task manager, and then an SDK worker.
    r"TransportException|Partition\w*Exception|is no longer reachable|Heartbeat of TaskManager|"
    "CANCELLED: client cancelled|Multiplexer hanging up|SDK Disconnect": (
        "A worker was lost: it crashed, ran out of memory or was shut down. Published data is "
        "intact. Run the same command again to resume: finished shards are kept."
    ),
}
"""The first pattern that matches a job's messages gives the cause."""


def prepare_submission(options: PipelineOptions) -> None:
    """Sets defaults in `options`, and raises if its `job_endpoint` does not respond."""
    portable = options.view_as(PortableOptions)
    explicit_options = options.get_all_options(drop_default=True)
    # Flink would otherwise restart the SDK workers between stages, about ten times a job.
    portable.environment_cache_millis = portable.environment_cache_millis or str(
        _WORKER_IDLE_MILLISECONDS
    )
    if portable.job_endpoint in (None, "embed"):
        return
    # Beam would wait five minutes, and then raise an exception without a message.
    timeout = int(explicit_options.get("job_server_timeout", _DEFAULT_CONNECT_TIMEOUT_SECONDS))
    with grpc.insecure_channel(portable.job_endpoint) as channel:
        try:
            grpc.channel_ready_future(channel).result(timeout)
        except grpc.FutureTimeoutError:
            raise ShardmillError(
                f"No Beam job server responded at --job_endpoint {portable.job_endpoint} within "
                f"{timeout} s, so no job was submitted. Check the address and that the cluster is "
                "running, or raise --job_server_timeout."
            ) from None


def raise_cluster_error(result: Any, error: Exception) -> None:
    """Raises if the cluster, and not Python code, caused the `error` of waiting for `result`."""
    if isinstance(error, grpc.RpcError):
        raise ShardmillError(
            f"Lost the connection to the job server ({error.details()}). The job may still be "
            "running: look in the cluster's job list. The dataset is complete when the job is."
        ) from error
    cause = re.sub(r"^Pipeline \S+ failed in state FAILED: ", "", str(error)).strip()
    if "Traceback (most recent call last)" in cause:
        return
    # `error` has only the innermost cause, such as "Connection refused", which is ambiguous. The
    # whole stack trace is a message, and Beam has no public accessor for those.
    messages = (entry.message_response.message_text for entry in getattr(result, "_messages", ()))
    text = "\n".join([cause, *messages])
    for pattern, explanation in _EXPLANATION_BY_PATTERN.items():
        if re.search(pattern, text):
            first_line = cause.partition("\n")[0]
            raise JobFailedError(f"{explanation}\n  Cause: {first_line}") from error


def filter_job_error(record: logging.LogRecord) -> bool:
    """Drops a job's error message, which Beam both logs on the root logger and raises."""
    return record.module != "portable_runner" or record.levelno < logging.ERROR
