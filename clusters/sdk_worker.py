"""Starts Beam's SDK worker with the staged wheels first on `sys.path`.

This replaces the `boot` program of Beam's container, which runs pip five times for each worker.
All other libraries come from the interpreter that runs this script.
"""

import argparse
import io
import os
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import grpc  # type: ignore[import-untyped]
from apache_beam.portability.api import (
    beam_artifact_api_pb2,
    beam_artifact_api_pb2_grpc,
    beam_provision_api_pb2,
    beam_provision_api_pb2_grpc,
    beam_runner_api_pb2,
)
from apache_beam.runners.worker import sdk_worker_main
from google.protobuf import json_format


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--id", required=True)
    parser.add_argument("--provision_endpoint", required=True)
    arguments, _ = parser.parse_known_args()
    metadata = [("worker_id", arguments.id)]
    with grpc.insecure_channel(arguments.provision_endpoint) as channel:
        service = beam_provision_api_pb2_grpc.ProvisionServiceStub(channel)
        request = beam_provision_api_pb2.GetProvisionInfoRequest()
        info = service.GetProvisionInfo(request, metadata=metadata).info
    directory = tempfile.mkdtemp(prefix="staged-")
    for content in _download_wheels(info, metadata):
        with zipfile.ZipFile(io.BytesIO(content)) as wheel:
            wheel.extractall(directory)
    sys.path.insert(0, directory)
    os.environ.update(
        WORKER_ID=arguments.id,
        PIPELINE_OPTIONS=json_format.MessageToJson(info.pipeline_options),
        LOGGING_API_SERVICE_DESCRIPTOR=str(info.logging_endpoint),
        CONTROL_API_SERVICE_DESCRIPTOR=str(info.control_endpoint),
        RUNNER_CAPABILITIES=" ".join(info.runner_capabilities),
    )
    sdk_worker_main.main([])


def _download_wheels(info: Any, metadata: list[tuple[str, str]]) -> Iterator[bytes]:
    with grpc.insecure_channel(info.artifact_endpoint.url) as channel:
        service = beam_artifact_api_pb2_grpc.ArtifactRetrievalServiceStub(channel)
        for artifact in info.dependencies:
            role = beam_runner_api_pb2.ArtifactStagingToRolePayload.FromString(
                artifact.role_payload
            )
            if role.staged_name.endswith(".whl"):
                request = beam_artifact_api_pb2.GetArtifactRequest(artifact=artifact)
                chunks = service.GetArtifact(request, metadata=metadata)
                yield b"".join(chunk.data for chunk in chunks)


if __name__ == "__main__":
    main()
