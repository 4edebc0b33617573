"""One job's directories, the output of its clean run, and the invariants after any other run."""

import json
import shutil
from pathlib import Path

from shardmill.dataset.manifest import MANIFEST, REJECTED
from tests.fault_injection.attempt import Attempt, run_attempt
from tests.fault_injection.injection import Fault
from tests.fault_injection.jobs import Job

Files = dict[str, bytes]
JOURNAL = ".shardmill/swap-"
"""The prefix of its name."""


class JobSandbox:
    def __init__(self, root: Path, job: Job) -> None:
        self.root, self.job = root, job
        self.input, self.output = root / "in", root / "out"
        self._arguments = [*job.prepare(str(self.input)), "--output", str(self.output)]
        self.old_files: Files = {}
        if job.flag:
            appended_path, hidden_path = self.input / job.appended_directory, root / "hidden"
            if job.appended_directory:
                appended_path.rename(hidden_path)
            assert_succeeded(run_attempt(root, _replace_flag(self._arguments, job.initial_flags)))
            if job.appended_directory:
                hidden_path.rename(appended_path)
            self.old_files = self.read_files()
        self.clean_run = assert_succeeded(self.run_job(1))
        self.new_files = self.read_files()
        assert self.new_files[MANIFEST] != self.old_files.get(MANIFEST)

    def run_job(
        self, workers: int, fault: Fault | None = None, kill_after: float | None = None
    ) -> Attempt:
        arguments = [*self._arguments, *self.job.flag.split(), "--workers", str(workers)]
        return run_attempt(self.root, arguments, fault, kill_after)

    def read_files(self) -> Files:
        """Reads every file in the output directory, including hidden ones."""
        paths = filter(Path.is_file, self.output.rglob("*"))
        return {str(path.relative_to(self.output)): path.read_bytes() for path in paths}

    def reset_output(self) -> None:
        shutil.rmtree(self.output, ignore_errors=True)
        for name, content in self.old_files.items():
            (self.output / name).parent.mkdir(parents=True, exist_ok=True)
            (self.output / name).write_bytes(content)

    @property
    def is_publishing(self) -> bool:
        return any(self.output.glob(f"{JOURNAL}*"))

    def assert_complete_or_absent(self) -> None:
        files = {name: content for name, content in self.read_files().items() if name[0] != "."}
        for name, content in files.items():
            assert content in (self.old_files.get(name), self.new_files.get(name)), (
                f"{name} is incomplete"
            )
        if MANIFEST not in files:
            assert not self.old_files or (self.is_publishing and self.job.flag == "--overwrite"), (
                "the old dataset is deleted"
            )
            assert self.is_publishing or not files, "files have final names before publishing"
            return
        listed_files = (
            self.new_files if files[MANIFEST] == self.new_files[MANIFEST] else self.old_files
        )
        # An append keeps the dataset readable throughout, so these files are replaced first.
        is_appending = self.job.flag == "--append" and self.is_publishing
        early_names = {REJECTED, "README.md"} if is_appending else set()
        mismatches = {
            name for name in listed_files if files.get(name) != listed_files[name]
        } - early_names
        assert not mismatches, f"the manifest exists, but not its {sorted(mismatches)}"

    def assert_rerun_matches(self, workers: int, must_resume: bool = True) -> int:
        """Returns the number of reused shards. With `must_resume`, that includes all finished ones."""
        checkpoint_count = len(list(self.output.glob(".shardmill/runs/*/written/[0-9]*")))
        old_identities = set(map(_get_file_identity, self.output.rglob("*")))
        assert_succeeded(self.run_job(workers))
        files = self.read_files()
        mismatches = {
            name for name in files | self.new_files if files.get(name) != self.new_files.get(name)
        }
        assert not mismatches, f"the rerun differs from a clean run in {sorted(mismatches)}"
        assert not (self.output / ".shardmill").exists(), "the work directory remains"
        names = [shard["name"] for shard in json.loads(files[MANIFEST])["shards"]]
        kept_count = sum(_get_file_identity(self.output / name) in old_identities for name in names)
        assert kept_count >= checkpoint_count or not must_resume, (
            f"{checkpoint_count} shards were finished, and {kept_count} kept"
        )
        return kept_count


def _replace_flag(arguments: list[str], flag_and_value: str) -> list[str]:
    """A flag takes one value, so `flag_and_value` replaces any occurrence in `arguments`."""
    replacement = flag_and_value.split()
    index = (
        arguments.index(replacement[0])
        if replacement and replacement[0] in arguments
        else len(arguments)
    )
    return [*arguments[:index], *replacement, *arguments[index + 2 :]]


def _get_file_identity(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


def assert_succeeded(result: Attempt) -> Attempt:
    assert result.exit_code == 0, f"exit code {result.exit_code}: {result.output_text}"
    return result


def assert_no_traceback(result: Attempt) -> Attempt:
    """Asserts success, or failure with an error message."""
    has_message = result.exit_code in (1, 2) and "error: " in result.output_text
    assert (has_message or not result.exit_code) and "Traceback" not in result.output_text, (
        f"{result.exit_code}: {result.output_text}"
    )
    return result
