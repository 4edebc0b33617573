"""Runs a Flink cluster until Ctrl-C, and writes the flags that submit a pipeline to it to a file."""

import argparse
import contextlib
import signal
import sys
import time
from pathlib import Path

from clusters.flink import INSTALL_DIRECTORY, ClusterError, run_flink_cluster


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m clusters", description=__doc__)
    parser.add_argument("--task_managers", type=int, default=2, metavar="N")
    restarts_help = "how often Flink restarts a job that fails"
    parser.add_argument("--restarts", type=int, default=0, metavar="N", help=restarts_help)
    parser.add_argument("--flags_file", type=Path, default=INSTALL_DIRECTORY / "flags")
    arguments = parser.parse_args()
    if arguments.task_managers < 1:
        parser.error(f"--task_managers must be at least 1, not {arguments.task_managers}")
    for stop_signal in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(stop_signal, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            _serve_cluster(arguments.task_managers, arguments.restarts, arguments.flags_file)
    except ClusterError as error:
        sys.exit(f"error: {error}")


def _serve_cluster(task_manager_count: int, restart_count: int, flags_file: Path) -> None:
    with run_flink_cluster(None, task_manager_count, restart_count) as cluster:
        try:
            flags_file.write_text("\n".join(cluster.get_beam_flags()) + "\n")
            print(
                f"Flink is running. Add $(cat {flags_file}) to a pipeline's command.\n"
                f"  REST API  {cluster.rest_url}/jobs/overview\n"
                f"  Logs      {cluster.directory}\n"
                "Ctrl-C stops the cluster and deletes the logs.",
                flush=True,
            )
            while True:
                time.sleep(1)
                cluster.replace_exited_task_managers()
        finally:
            flags_file.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
