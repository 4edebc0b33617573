"""Fuzzes our parsers with atheris, and keeps each one's corpus and findings in a directory."""

import argparse
import hashlib
import math
import os
import resource
import sys
import tempfile
import time
import traceback
import warnings
from multiprocessing import get_context
from pathlib import Path

from tests.fuzzing import TARGETS, load_target

MAX_MEMORY_BYTES = 2 << 30
"""Of address space, so that a huge allocation fails even if it is never touched."""
TIMEOUT_SECONDS = 30
ROUND_SECONDS = 45
"""Code that atheris has instrumented leaks about 12 MB a second, so the process is renewed."""


def fuzz_target(name: str, directory: Path, scratch: Path, seconds: int) -> None:
    """libFuzzer ends the process, so each target gets one of its own."""
    import atheris

    os.environ["OPENBLAS_NUM_THREADS"] = os.environ["MALLOC_ARENA_MAX"] = "1"
    warnings.simplefilter("ignore")
    os.dup2(os.open(directory / "log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC), 2)
    with atheris.instrument_imports(include=["shardmill"], enable_loader_override=False):
        target = load_target(name, scratch)
    for index, seed in enumerate(target.seeds):
        (directory / "corpus" / f"seed-{index}").write_bytes(seed)
    resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    seen, runs, started = set(), 0, time.process_time()
    progress = os.open(scratch / "progress", os.O_WRONLY | os.O_CREAT)

    def run_input(data: bytes) -> None:
        nonlocal runs
        runs += 1
        try:
            target(data)
        except Exception as error:  # One finding for each line, and the search goes on.
            last = traceback.extract_tb(error.__traceback__)[-1]
            key = hashlib.sha1(f"{type(error)}{last.filename}{last.line}".encode()).hexdigest()[:8]
            if key not in seen:
                seen.add(key)
                (directory / "findings" / key).write_bytes(data)
                (directory / "findings" / f"{key}.txt").write_text(
                    ascii(data) + traceback.format_exc()
                )
        os.pwrite(progress, b"%12d %12.1f" % (runs, time.process_time() - started), 0)

    flags = [f"-max_total_time={seconds}", f"-timeout={TIMEOUT_SECONDS}", "-max_len=600"]
    flags += [f"-artifact_prefix={directory}/findings/", str(directory / "corpus")]
    atheris.Setup([name, *flags], run_input)
    atheris.Fuzz()


def fuzz_round(name: str, directory: Path, seconds: int) -> tuple[float, float, bool]:
    """How many inputs were tried, in how much CPU time, and whether the process failed."""
    with tempfile.TemporaryDirectory() as scratch:
        arguments = name, directory, Path(scratch), seconds
        process = get_context("fork").Process(target=fuzz_target, args=arguments)
        process.start()
        process.join()
        if not Path(scratch, "progress").exists():
            sys.exit((directory / "log").read_text())
        runs, cpu_seconds = map(float, Path(scratch, "progress").read_text().split())
    return runs, cpu_seconds, bool(process.exitcode)


def main() -> int:
    parser = argparse.ArgumentParser("python -m tests.fuzzing", description=__doc__)
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; all by default")
    parser.add_argument("--seconds", type=int, default=300, help="of CPU time, for each target")
    parser.add_argument("--directory", type=Path, default=Path("build/fuzz"))
    flags, status = parser.parse_args(), 0
    for name in flags.targets or TARGETS:
        directory = flags.directory.absolute() / name
        for part in ("corpus", "findings"):
            (directory / part).mkdir(parents=True, exist_ok=True)
        runs, seconds, failed = 0.0, 0.0, False
        while seconds < flags.seconds and not failed:
            length = min(ROUND_SECONDS, math.ceil(flags.seconds - seconds))
            run_count, cpu_seconds, failed = fuzz_round(name, directory, length)
            runs, seconds = runs + run_count, seconds + cpu_seconds
        findings = [path for path in (directory / "findings").iterdir() if not path.suffix]
        print(f"{name}: {runs:,.0f} inputs, {seconds:.0f} s of CPU, {len(findings)} findings")
        status |= bool(findings or failed)
    return status


if __name__ == "__main__":
    sys.exit(main())
