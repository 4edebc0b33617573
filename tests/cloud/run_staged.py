"""Stands in for Dataflow's workers: runs the staged graph on stdin, and prints its counters."""

import json
import sys

from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import shardmill

assert shardmill.__file__.startswith(sys.prefix), shardmill.__file__
graph = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in graph.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    del environment.dependencies[:]
counters = {}
for counter in (
    FnApiRunner().run_via_runner_api(graph, PipelineOptions([])).metrics().query()["counters"]
):
    if counter.key.metric.namespace == "shardmill":
        name = counter.key.metric.name
        counters[name] = counters.get(name, 0) + counter.committed
print(json.dumps(counters))
