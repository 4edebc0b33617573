"""Runs a job manager, task managers and Beam's job server as processes that listen on loopback."""

import contextlib
import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
INSTALL_DIRECTORY = Path(__file__).parents[1] / ".clusters"
STARTUP_TIMEOUT_SECONDS = 300

_PATCH_JAR = INSTALL_DIRECTORY / "patches.jar"
"""Written by PatchBeam.java, as the last step of the installation."""
_CLASS_PATH = f"{_PATCH_JAR}:{INSTALL_DIRECTORY}/jars/*"
_JOB_MANAGER_CLASS = "org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint"
_TASK_MANAGER_CLASS = "org.apache.flink.runtime.taskexecutor.TaskManagerRunner"
_JOB_SERVER_CLASS = "org.apache.beam.runners.flink.FlinkJobServerDriver"
_REFLECTED_PACKAGES = ("lang", "net", "io", "nio", "text", "time", "util", "util.concurrent")
_JVM_FLAGS = (
    # The JVMs only pass references between Python workers, so start-up time matters most.
    "-Xmx768m",
    "-XX:+UseSerialGC",
    "-XX:TieredStopAtLevel=1",
    "-XX:-UsePerfData",
    "--enable-native-access=ALL-UNNAMED",
    "--sun-misc-unsafe-memory-access=allow",
    "-Djava.net.preferIPv4Stack=true",
    "-Dorg.slf4j.simpleLogger.showDateTime=true",
    "-Dorg.slf4j.simpleLogger.dateTimeFormat=HH:mm:ss.SSS",
    *(f"--add-opens=java.base/java.{name}=ALL-UNNAMED" for name in _REFLECTED_PACKAGES),
)
_WATCHDOG = ("sh", "-c", 'exec 3<&0; (read _ <&3; kill -KILL 0) & exec "$@" </dev/null 3<&-', "sh")
"""Runs a command, and kills its process group when stdin is closed: also if this process is killed."""
_FLINK_CONFIG = {
    "jobmanager.rpc.address": HOST,
    "jobmanager.bind-host": HOST,
    "rest.address": HOST,
    "rest.bind-address": HOST,
    "taskmanager.host": HOST,
    "taskmanager.bind-host": HOST,
    "taskmanager.numberOfTaskSlots": 1,
    # Flink's start scripts would derive these from one total.
    "taskmanager.cpu.cores": 1,
    "taskmanager.memory.framework.heap.size": "128m",
    "taskmanager.memory.framework.off-heap.size": "128m",
    "taskmanager.memory.task.heap.size": "512m",
    "taskmanager.memory.task.off-heap.size": "128m",
    "taskmanager.memory.managed.size": "256m",
    "taskmanager.memory.network.min": "64m",
    "taskmanager.memory.network.max": "64m",
    "taskmanager.memory.jvm-metaspace.size": "256m",
    "taskmanager.memory.jvm-overhead.min": "192m",
    "taskmanager.memory.jvm-overhead.max": "192m",
    # Each of a job's dozens of blocking exchanges would otherwise reserve 512 network buffers.
    "taskmanager.network.sort-shuffle.min-buffers": 16,
    # Beam is on every class path, so its classes are loaded once and not for each job.
    "classloader.resolve-order": "parent-first",
    # Two refused heartbeats mark a task manager as lost. The timeouts allow for a loaded machine.
    "heartbeat.interval": "1s",
    "heartbeat.timeout": "120s",
    "pekko.ask.timeout": "120s",
    "rest.retry.max-attempts": 2,
}


class ClusterError(RuntimeError):
    """The cluster is not installed, did not start, or has lost a process."""


class FlinkCluster:
    """Each task manager has one slot, and starts an SDK worker process for each job.

    All processes inherit the environment variables of this one, and log to `directory`.
    """

    def __init__(self, directory: Path, task_manager_count: int) -> None:
        self.directory, self.task_manager_count = directory, task_manager_count
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self._rpc_port, self._rest_port, self._job_port = _find_free_ports(3)
        self.rest_url = f"http://{HOST}:{self._rest_port}"
        self._task_manager_serial = 0

    def get_beam_flags(self, python: str | Path = sys.executable) -> list[str]:
        """Returns the flags that run a pipeline here, with SDK workers in the interpreter `python`."""
        command = shlex.join([str(python), "-I", str(Path(__file__).with_name("sdk_worker.py"))])
        descriptor, script = tempfile.mkstemp(".sh", "sdk-worker-", self.directory)
        with os.fdopen(descriptor, "w") as file:
            file.write(f'#!/bin/sh\nexec {command} "$@"\n')
        os.chmod(script, 0o700)
        return [
            "--runner=FlinkRunner",
            f"--job_endpoint={HOST}:{self._job_port}",
            f"--parallelism={self.task_manager_count}",
            "--environment_type=PROCESS",
            f"--environment_options=process_command={script}",
            "--shared_filesystem",
            "--experiments=disable_logging_submission_environment",
        ]

    def fetch_json(self, path: str) -> Any:
        """Returns the response of Flink's REST API to a GET of `path`, such as `/jobs/overview`."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(self.rest_url + path, timeout=STARTUP_TIMEOUT_SECONDS) as response:
            return json.load(response)

    def list_task_managers(self) -> list[str]:
        """Returns the names of the registered task managers, which are keys of `processes`."""
        return sorted(entry["id"] for entry in self.fetch_json("/taskmanagers")["taskmanagers"])

    def start(self, restart_count: int) -> None:
        config = _FLINK_CONFIG | {
            "jobmanager.rpc.port": self._rpc_port,
            "rest.port": self._rest_port,
            "restart-strategy.type": "fixed-delay",
            "restart-strategy.fixed-delay.attempts": restart_count,
            "restart-strategy.fixed-delay.delay": "3s",
        }
        lines = [f"{key}: {value}\n" for key, value in config.items()]
        (self.directory / "config.yaml").write_text("".join(lines))
        self._start_jvm("job-manager", _JOB_MANAGER_CLASS, f"--configDir={self.directory}")
        self._start_jvm(
            "job-server",
            _JOB_SERVER_CLASS,
            f"--flink-master={HOST}:{self._rest_port}",
            f"--flink-conf-dir={self.directory}",
            f"--artifacts-dir={self.directory / 'artifacts'}",
            f"--job-host={HOST}",
            f"--job-port={self._job_port}",
            "--artifact-port=0",
            "--expansion-port=-1",
        )
        self._wait_until(lambda: _is_listening(self._rpc_port))
        self.start_task_managers()
        self._wait_until(lambda: _is_listening(self._job_port))

    def start_task_managers(self) -> None:
        """Starts the missing task managers, and waits until exactly the running ones are registered."""
        while len(self._list_running_task_managers()) < self.task_manager_count:
            self._task_manager_serial += 1
            name = f"task-manager-{self._task_manager_serial}"
            arguments = f"--configDir={self.directory}", f"-Dtaskmanager.resource-id={name}"
            self._start_jvm(name, _TASK_MANAGER_CLASS, *arguments)
        self._wait_until(lambda: self.list_task_managers() == self._list_running_task_managers())

    def replace_exited_task_managers(self) -> None:
        """Raises if the job manager or the job server has exited."""
        for name in self._list_running_task_managers():
            if self.processes[name].poll() is not None:
                self.kill_process(name)
        self.start_task_managers()

    def kill_process(self, name: str) -> None:
        """Sends SIGKILL to `processes[name]` and to its SDK workers, like the loss of a machine."""
        process = self.processes.pop(name)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()

    def close(self) -> None:
        for name in list(self.processes):
            self.kill_process(name)

    def _validate_processes(self) -> None:
        """Raises with the end of the log if a process has exited."""
        for name, process in self.processes.items():
            if process.poll() is not None:
                log = (self.directory / f"{name}.log").read_text(errors="replace")
                raise ClusterError(
                    f"{name} exited with status {process.returncode}:\n{log[-3000:]}"
                )

    def _list_running_task_managers(self) -> list[str]:
        return sorted(name for name in self.processes if name.startswith("task-manager"))

    def _start_jvm(self, name: str, main_class: str, *arguments: str) -> None:
        temporary_directory = self.directory / name
        temporary_directory.mkdir()
        command = [*_WATCHDOG, "java", *_JVM_FLAGS, f"-Djava.io.tmpdir={temporary_directory}"]
        with (self.directory / f"{name}.log").open("wb") as log:
            self.processes[name] = subprocess.Popen(
                [*command, "-cp", _CLASS_PATH, main_class, *arguments],
                cwd=temporary_directory,
                env=os.environ | {"TMPDIR": str(temporary_directory)},
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                process_group=0,
            )

    def _wait_until(self, is_ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self._validate_processes()
            with contextlib.suppress(OSError):  # The REST API is not available yet.
                if is_ready():
                    return
            time.sleep(0.25)
        raise ClusterError(f"The Flink cluster was not ready after {STARTUP_TIMEOUT_SECONDS} s.")


@contextlib.contextmanager
def run_flink_cluster(
    directory: Path | None = None, task_manager_count: int = 2, restart_count: int = 0
) -> Iterator[FlinkCluster]:
    """Yields a cluster that accepts jobs. Its logs are kept only in an explicit, empty `directory`.

    Flink restarts a job after each of its first `restart_count` failures.
    """
    if not _PATCH_JAR.exists():
        raise ClusterError(f"{_PATCH_JAR} is missing. Run `make install-runners`.")
    with contextlib.ExitStack() as stack:
        directory = directory or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="shardmill-flink-"))
        )
        cluster = FlinkCluster(directory.absolute(), task_manager_count)
        stack.callback(cluster.close)
        cluster.start(restart_count)
        yield cluster


def _find_free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server((HOST, 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
