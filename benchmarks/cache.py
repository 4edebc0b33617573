"""Generated inputs, kept on disk between runs and in the page cache during one."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.job import LIBRARY_PYTHON, InputSpec
from benchmarks.processes import run_in_processes


def generate_input(data: InputSpec, scale: float, cache: Path) -> Path:
    """The directory that holds `data` at `scale`, filled if no earlier call completed it."""
    directory = cache / f"{data.name}-x{scale:g}"
    complete = cache / f"{directory.name}.complete"
    if not (complete.exists() and directory.exists()):
        complete.unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)
        directory.mkdir(parents=True)
        run_in_processes(data.tasks(directory, scale))
        if data.finish:
            data.finish(directory)
        complete.touch()
    return directory


def install_libraries(data: Path) -> None:
    """Creates the other libraries' environment beside `data`. They pin versions that we do not."""
    python = Path(LIBRARY_PYTHON.format(data=data))
    environment, uv = python.parents[1], Path(sys.executable).with_name("uv")
    if not python.exists():
        subprocess.run([uv, "venv", "--quiet", "--python", sys.executable, environment], check=True)
    requirements = Path(__file__).with_name("peers") / "requirements.txt"
    flags = ["--quiet", "--compile-bytecode", "--requirement", str(requirements)]
    subprocess.run([uv, "pip", "install", "--python", environment, *flags], check=True)


def warm_page_cache(directory: Path) -> None:
    """Reads every file, and flushes earlier writes, so that no run waits for the disk."""
    buffer = bytearray(1 << 20)
    for path in filter(Path.is_file, directory.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    os.sync()
