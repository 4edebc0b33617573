"""Tracks which files of the output directory shardmill owns, and commits a dataset to it."""

import contextlib
import json
import os
import posixpath
import uuid
from collections.abc import Callable, Collection, Iterable
from functools import partial
from pathlib import PurePosixPath

import pydantic

from shardmill import storage
from shardmill.core.errors import MAX_LISTED_FILES, ShardmillError
from shardmill.core.hashing import compute_digest, crc32c
from shardmill.core.parallel import map_in_order
from shardmill.dataset.manifest import (
    MANIFEST,
    REJECTED,
    REPORT,
    STATISTICS,
    FileName,
    Manifest,
    find_manifest,
)
from shardmill.engine.checkpoints import WORK_DIRECTORY
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.lease import Lease
from shardmill.storage import conditional
from shardmill.storage.base import ConflictError

_REPORT_GENERATOR_TAG = b'<meta name="generator" content="shardmill">'


def list_owned_files(directory: str, manifest: Manifest | None) -> set[str]:
    """The names of the files that shardmill wrote, except side files that the user replaced."""
    if manifest is None:
        return set()
    owned = {MANIFEST, *manifest.files}
    for name in manifest.side_files.keys() - {REJECTED, STATISTICS}:
        path, checksum = storage.join_path(directory, name), manifest.side_files[name]
        if storage.file_exists(path) and f"{crc32c(storage.read_bytes(path)):08x}" != checksum:
            owned.remove(name)
    if storage.file_exists(report := storage.join_path(directory, REPORT)):
        with storage.open_read(report) as page:
            owned |= {REPORT} if _REPORT_GENERATOR_TAG in page.read(1024) else set()
    return owned


def create_output_predicate(directory: str, owned: Collection[str]) -> Callable[[str], bool]:
    """Returns a test for whether a path, or the target of a link, is one of the `owned` files."""
    resolve_path = str if storage.is_remote(directory) else os.path.realpath
    names = {posixpath.basename(name) for name in owned}
    paths = {storage.join_path(resolve_path(directory), name) for name in owned}
    return lambda path: posixpath.basename(path) in names and resolve_path(path) in paths


def is_whole(directory: str, manifest: Manifest) -> bool:
    sizes = {shard.name: shard.size for shard in manifest.shards}
    infos = _map_files(directory, manifest.files, storage.stat_file)
    files = zip(manifest.files, infos, strict=True)
    return all(info.exists and info.size == sizes.get(name, info.size) for name, info in files)


def _map_files[T](directory: str, names: Iterable[str], action: Callable[[str], T]) -> list[T]:
    """Runs `action` concurrently on an object store, where each file costs a round trip."""
    paths = (storage.join_path(directory, name) for name in names)
    return list(map_in_order(action, paths, storage.get_io_profile(directory).thread_count))


def validate_no_foreign_files(
    directory: str, job: JobSpec, owned: Collection[str], targets: Iterable[str]
) -> None:
    """Raises if a file that is not `owned` is named like a shard, or is one of `targets`."""
    template, targets = job.sharding_policy.name_template, set(targets)
    looks_like_shard = template.compile_pattern(job.splitter.names).fullmatch
    depths = {name.count("/") for name in [template.text, *targets] if name[:6] != "index/"}
    patterns = ["index/*", *("*/" * depth + "*" for depth in depths)]
    present = {
        info.path[len(directory) :].lstrip("/")
        for pattern in patterns
        for info in storage.match_below(directory, pattern)
    }
    foreign_files = (set(filter(looks_like_shard, present)) | (present & targets)) - set(owned)
    if foreign_files:
        names = "".join(f"  {name}\n" for name in sorted(foreign_files)[:MAX_LISTED_FILES])
        raise ShardmillError(
            f"{directory} holds files that shardmill did not write, and that would be replaced or "
            f"taken for shards:\n{names}Move them away, or choose another --output."
        )


class CommitJournal(pydantic.BaseModel, frozen=True):
    """The idempotent moves and deletions that publish a dataset from the checkpoint store."""

    manifest: Manifest
    moves: dict[FileName, FileName]
    """Maps the final name of each file to its current name."""
    stale: list[FileName]
    replaced: Manifest | None
    """The old manifest, if the first move invalidates it."""
    is_overwrite: bool = False

    def commit_files(self, lease: Lease, base_digest: str) -> None:
        """Raises unless `lease` is held, and the published manifest still has `base_digest`."""
        directory, name = lease.output, _create_journal_name()
        # After a power failure, the journal must not name files whose entries were lost.
        parents = {parent for name in self.moves.values() for parent in PurePosixPath(name).parents}
        for parent in parents:
            storage.sync_directory(storage.join_path(directory, str(parent)))
        # pydantic's own JSON cannot hold the surrogates of a name that is not UTF-8.
        storage.write_bytes(lease.get_work_path(name), json.dumps(self.model_dump()).encode())
        work_directory = storage.join_path(directory, WORK_DIRECTORY)
        storage.sync_directory(work_directory)
        if not lease.commit_journal(
            name, lambda: compute_manifest_digest(find_manifest(directory)) == base_digest
        ):
            storage.delete_file(lease.get_work_path(name))
            raise lease.create_lost_error()
        storage.sync_directory(work_directory)
        finish_pending_commit(lease)

    def apply_moves(self, directory: str, is_pending: Callable[[], bool]) -> None:
        """An attempt may stall here while another finishes it, and later commits follow.

        It then changes nothing. The sources have unique names and are gone. All other requests are
        conditional on versions that were read while the journal was pending.
        """
        get_path = partial(storage.join_path, directory)
        sources = {get_path(name): get_path(source) for name, source in self.moves.items()}
        names = [MANIFEST, *self.stale]
        versions = _map_files(directory, names, conditional.get_version)
        version_by_path = dict(zip(map(get_path, names), versions, strict=True))
        if not is_pending():
            return

        def move_file(target: str) -> None:
            try:
                storage.rename_file(sources[target], target)
            except FileNotFoundError:  # An earlier attempt has moved it.
                if not storage.file_exists(target) and is_pending():
                    raise ShardmillError(
                        f"Cannot finish the commit to {directory}: both {target} and its source "
                        f"{sources[target]} are missing. Restore either file and run the command "
                        "again, or choose another --output."
                    ) from None

        def replace_file(path: str, content: bytes | None = None) -> None:
            conditional.replace_file(path, version_by_path.pop(path, None), content)

        # A concurrent attempt may have committed already.
        if self.replaced and find_manifest(directory) != self.manifest:
            replace_file(get_path(MANIFEST))
            storage.sync_directory(directory)
        _map_files(directory, self.moves, move_file)
        _map_files(directory, self.stale if self.replaced else (), replace_file)
        for parent in set(map(posixpath.dirname, sources)):
            storage.sync_directory(parent)
        replace_file(get_path(MANIFEST), self.manifest.to_bytes())
        storage.sync_directory(directory)
        _map_files(directory, () if self.replaced else self.stale, replace_file)


def compute_manifest_digest(manifest: Manifest | None) -> str:
    return compute_digest(manifest and manifest.to_bytes().decode())


def _create_journal_name() -> str:
    return f"swap-{uuid.uuid4().hex}.json"


def _load_journal(lease: Lease, name: str) -> CommitJournal | None:
    try:
        content = storage.read_bytes(lease.get_work_path(name))
        return CommitJournal.model_validate(json.loads(content))
    except (FileNotFoundError, ValueError):
        return None


def finish_pending_commit(lease: Lease) -> CommitJournal | None:
    """Applies the journal that `lease` holds, if any, deletes the work files, and returns it."""
    state = lease.read_state()
    if state.holder_id != lease.holder_id or not (name := state.journal):
        return None

    def is_pending() -> bool:
        return lease.read_state().journal == name

    journal = _load_journal(lease, name)
    while journal:
        with contextlib.suppress(ConflictError):
            journal.apply_moves(lease.output, is_pending)
            break
    _delete_work_files(lease, is_pending)
    lease.clear_journal(name)
    return journal


def _delete_work_files(lease: Lease, is_pending: Callable[[], bool]) -> None:
    """Deletes what exists while the journal is pending, which no later run can have written.

    The journal outlives the checkpoints, so a rerun of an overwrite that was interrupted here
    finishes it instead of converting again.
    """
    directory = storage.join_path(lease.output, WORK_DIRECTORY)
    is_remote = storage.is_remote(directory)
    patterns = ["runs/**", "swap*.json"] if is_remote else ["swap*.json"]
    listings = [[info.path for info in storage.match_below(directory, p)] for p in patterns]
    if not is_pending():
        return
    if not is_remote:
        storage.delete_tree(lease.get_work_path("runs"))
    for paths in listings:
        thread_count = storage.get_io_profile(directory).thread_count
        list(map_in_order(storage.delete_file, paths, thread_count))


def release_output(lease: Lease) -> None:
    """Deletes the checkpoints that failed runs have left, and releases `lease`."""
    # As a commit whose journal has no file, so that a successor does not resume from them.
    has_checkpoints = storage.is_directory(lease.get_work_path("runs"))
    if has_checkpoints and lease.commit_journal(_create_journal_name(), lambda: True):
        finish_pending_commit(lease)
    lease.release()


def is_generated_file(directory: str, name: str) -> bool:
    """Whether shardmill wrote `name`, for the current dataset or for a pending commit."""
    journal_name = (lease := Lease(directory)).read_state().journal
    journal = _load_journal(lease, journal_name) if journal_name else None
    manifests = [journal.manifest, journal.replaced] if journal else []
    with contextlib.suppress(ShardmillError):  # The manifest may be another program's.
        manifests.append(find_manifest(directory))
    return any(name in list_owned_files(directory, manifest) for manifest in manifests)
