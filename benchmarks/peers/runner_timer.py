"""Times a command without a cluster's start-up. Usage: runner_timer.py local|flink OUTPUT COMMAND..."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

from clusters.flink import run_flink_cluster

runner, output, *command = sys.argv[1:]
with run_flink_cluster() if runner == "flink" else contextlib.nullcontext() as cluster:
    start = time.perf_counter()
    subprocess.run([*command, *(cluster.get_beam_flags() if cluster else [])], check=True)
    os.sync()
    Path(output, "seconds").write_text(str(time.perf_counter() - start))
