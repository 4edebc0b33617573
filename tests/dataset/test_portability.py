"""Reading needs nothing that Windows lacks."""

import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """
import os, sys
sys.modules.update(fcntl=None, resource=None)
del os.fork, os.register_at_fork, os.pread
import shardmill
import shardmill.storage.objects  # What a bucket needs, besides its client.

def sum_ids(dataset):
    return sum(int(batch["id"].sum()) for batch in dataset.batches(4, shuffle=0))

if __name__ == "__main__":
    import multiprocessing
    dataset = shardmill.open(sys.argv[1])
    process = multiprocessing.get_context("spawn").Process(target=sum_ids, args=(dataset,))
    process.start()
    process.join()
    print(sum_ids(shardmill.interleave([dataset])), dataset[3]["id"], process.exitcode)
"""


@pytest.mark.slow
def test_reading_needs_no_posix_module(write_dataset, tmp_path):
    (script := tmp_path / "read.py").write_text(SCRIPT)
    command = [sys.executable, script, write_dataset({"id": np.arange(10)}, [5, 5])]
    assert subprocess.check_output(command, text=True) == "45 3 0\n"
