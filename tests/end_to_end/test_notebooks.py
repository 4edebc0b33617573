"""Conversions in a real Jupyter kernel."""

from contextlib import contextmanager

import numpy as np
import pytest
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

from tests.reference import compute_x, read_column, read_payloads, write_numbered_rows

pytestmark = pytest.mark.slow

TIMEOUT_SECONDS = 300
DEFINITIONS = """
import functools
import shardmill as sm

@functools.cache
def get_scale():
    return SCALE

def scale_sample(sample):
    return sample | {"x": sample["x"] * get_scale()}

SCALE = 3
recipe = sm.Recipe(input="*.h5", sample="row", steps=[sm.Map(scale_sample)])
"""
OWN_PIPELINE = """
import apache_beam as beam
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from shardmill import transforms

with beam.Pipeline(FnApiRunner()) as pipeline:
    (
        pipeline
        | transforms.ReadSamples("*.h5", sample="row")
        | transforms.ApplySteps(sm.Map(scale_sample))
        | transforms.EncodeExamples()
        | transforms.WriteToTFRecord("records", shard_name_template="")
    )
with beam.Pipeline(FnApiRunner()) as pipeline:
    pipeline | transforms.Convert(recipe.updated(output="own"))
"""


@contextmanager
def start_kernel(directory):
    """Yields a function that executes a cell and returns its outputs by message type."""
    manager = KernelManager(
        ip="127.0.0.1",
        connection_file=str(directory / "kernel.json"),
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # Only this interpreter's kernel.
    )
    manager.start_kernel(cwd=directory)
    client = manager.client()

    def execute_cell(source):
        outputs = {}

        def record_output(message):
            outputs.setdefault(message["msg_type"], []).append(message["content"])

        client.execute_interactive(source, output_hook=record_output, timeout=TIMEOUT_SECONDS)
        assert "error" not in outputs, "\n".join(outputs["error"][0]["traceback"])
        return outputs

    try:
        client.start_channels()
        client.wait_for_ready(TIMEOUT_SECONDS)
        yield execute_cell
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize(
    "setup",
    ["import pandas", "import sys; sys.modules['pandas'] = None"],
    ids=["with pandas", "without pandas"],
)
def test_kernel_converts_with_functions_from_cells(tmp_path, monkeypatch, setup):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    write_numbered_rows(tmp_path, 6, 4)
    with start_kernel(tmp_path) as execute_cell:
        execute_cell(setup)
        execute_cell(DEFINITIONS)
        for output, keywords in (("default", ""), ("single", "workers=1")):
            outputs = execute_cell(f"sm.convert(recipe, output='{output}', {keywords})")
            assert "stream" not in outputs
            summary = outputs["execute_result"][0]["data"]["text/plain"]
            assert summary.startswith(f"Wrote {output} ")
            assert "10  train, in 1 shard\n" in summary
            bars = outputs["update_display_data"][-1]["data"]
            assert "<progress" in bars["text/html"]
            assert "10 of 10 records" in bars["text/plain"]
        execute_cell("\n\n" + DEFINITIONS)
        outputs = execute_cell("sm.convert(recipe, output='single', workers=1, progress=False)")
        assert "is up to date" in outputs["execute_result"][0]["data"]["text/plain"]
        assert "display_data" not in outputs
        execute_cell(OWN_PIPELINE)
    for output in ("default", "single", "own"):
        np.testing.assert_array_equal(read_column(tmp_path / output, "x"), 3 * compute_x(range(10)))
    assert len(read_payloads(tmp_path / "records")) == 10
