"""An `IterableDataset` for torch's `DataLoader`. Importing this imports torch."""

from collections.abc import Iterator, Mapping, Sized
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch

from shardmill.core.columns import iterate_samples
from shardmill.core.errors import UsageError
from shardmill.loaders.chunk_source import (
    ChunkSource,
    Names,
    Transform,
    select_features,
    transform_items,
)
from shardmill.loaders.rank_assignment import RankAssignment, validate_integer
from shardmill.loaders.state import PassProgress, resume_assignment

_MAX_WORKERS = 256
_MAX_RANKS_PER_HOST = 64


@dataclass(slots=True)
class _Pass:
    """The latest pass that this process began, and how many items it has delivered."""

    assignment: RankAssignment
    pass_count: int
    """The rank's count in shared memory after this pass began. Workers would have changed it."""
    step: int = 0
    progress: PassProgress | None = None


@dataclass(eq=False)
class TorchLoader(torch.utils.data.IterableDataset[Any]):
    loader: ChunkSource
    assignment: RankAssignment
    detects_rank: bool
    """Whether `torch.distributed` gives the rank, instead of `assignment`."""
    is_batched: bool
    pad: bool
    as_tuple: Names | None
    transform: Transform | None

    def __post_init__(self) -> None:
        self.assignment = replace(self.assignment, allow_repeats=True)
        self._parent_process_group: tuple[int, int] | None = None
        self._pass: _Pass | None = None
        self._resumed: RankAssignment | None = None
        # Shared, because a loader's workers get copies of this object, and may outlive an epoch.
        # There is a row for each rank, because ranks that inherit this object share the memory too.
        # Of `n` workers, each writes every n-th column, so that all columns stay equal.
        shared = torch.zeros((3, _MAX_RANKS_PER_HOST, _MAX_WORKERS), dtype=torch.int64)
        self._epochs, self._pass_counts, self._is_resuming = shared.share_memory_()  # type: ignore[no-untyped-call]
        self._epochs[:] = self.assignment.epoch
        self._count_before_workers_start()

    def __getstate__(self) -> dict[str, Any]:
        """A loader pickles this object for workers that it does not fork, each time they start."""
        self._count_before_workers_start()
        return self.__dict__ | {"_parent_process_group": self._find_process_group()}

    def set_epoch(self, epoch: int) -> None:
        """Reassigns the samples to ranks and workers. Every rank must make the same call.

        It discards a loaded state of another epoch.
        """
        validate_integer("epoch", epoch, 0)
        rows = self._get_own_rows()
        self._epochs[rows], self._pass_counts[rows], self._pass = epoch, 0, None
        if self._resumed and self._resumed.epoch != epoch:
            self._is_resuming[rows] = 0
        self._count_before_workers_start()

    def state_dict(self) -> dict[str, Any]:
        """The position after the items that this process has delivered in its latest pass."""
        upcoming, cell = self._get_next_assignment()
        count = int(self._pass_counts[cell][0])
        current = self._pass
        # In a worker, the count may be reset by `set_epoch` while the pass goes on.
        if not torch.utils.data.get_worker_info() and count != (
            current.pass_count if current else 0
        ):
            if not self._is_resuming[cell][0]:
                raise UsageError(
                    "DataLoader workers read ahead, so this process cannot tell which batches were "
                    "delivered. Use state_dict() of torchdata's StatefulDataLoader."
                )
            current = None
        current = current or _Pass(upcoming, count)
        current.progress = current.progress or PassProgress(self.loader, current.assignment)
        return current.progress.create_state(current.step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next pass continue from `state`, which may also be a `StatefulDataLoader`'s."""
        assignment, cell = self._get_next_assignment(resume=False)
        in_worker = torch.utils.data.get_worker_info() is not None
        self._resumed = resume_assignment(self.loader, assignment, state, in_worker=in_worker)
        self._is_resuming[cell if in_worker else self._get_own_rows()], self._pass = 1, None

    def __len__(self) -> int:
        """This rank's samples or batches in a whole epoch, whatever the number of workers."""
        is_known = isinstance(self.loader, Sized)
        if not (is_known and (plan := self.loader.plan_batches(self._resolve_assignment()))):
            raise TypeError("The length of this dataset is not known in advance.")
        return plan.batch_count

    def __iter__(self) -> Iterator[Any]:
        assignment, cell = self._get_next_assignment()
        self._is_resuming[cell] = 0
        if assignment.epoch == self._epochs[cell][0]:
            self._pass_counts[cell] = assignment.pass_index - self.assignment.pass_index + 1
        self._pass = _Pass(assignment, int(self._pass_counts[cell][0]))
        return _count_items(self._read_items(assignment), self._pass)

    def _read_items(self, assignment: RankAssignment) -> Iterator[Any]:
        items: Iterator[Any]
        if self.is_batched:
            items = self.loader.read_batches(assignment, self.pad)
        else:
            chunks = self.loader.read_chunks(assignment)
            chunks = chunks if self.transform else map(_convert_to_tensors, chunks)
            items = chain.from_iterable(map(iterate_samples, chunks))
        if self.is_batched or self.transform:
            items = map(_convert_to_tensors, transform_items(items, self.transform, assignment))
        names = self.as_tuple
        return items if names is None else (select_features(item, names) for item in items)

    def _get_next_assignment(self, resume: bool = True) -> tuple[RankAssignment, tuple[int, slice]]:
        """That of this process's next pass, and the index of its cells in shared memory."""
        worker_info = torch.utils.data.get_worker_info()
        worker, workers = (worker_info.id, worker_info.num_workers) if worker_info else (0, 1)
        assignment = replace(self._resolve_assignment(), worker_index=worker, worker_count=workers)
        cell = assignment.rank % _MAX_RANKS_PER_HOST, slice(worker % _MAX_WORKERS, None, workers)
        if not (resume and self._is_resuming[cell][0]):
            pass_index = assignment.pass_index + int(self._pass_counts[cell][0])
            epoch = int(self._epochs[cell][0])
            return replace(assignment, epoch=epoch, pass_index=pass_index), cell
        if not self._resumed:
            raise UsageError("Call load_state_dict() before persistent workers start.")
        names = "epoch", "pass_index", "remaining", "resumes_one_worker"
        return replace(assignment, **{name: getattr(self._resumed, name) for name in names}), cell

    def _get_own_rows(self) -> int | slice:
        group = self._find_process_group()
        return group[0] % _MAX_RANKS_PER_HOST if group else slice(None)

    def _find_process_group(self) -> tuple[int, int] | None:
        """The rank and world size in `torch.distributed`, which only forked workers inherit."""
        if not self.detects_rank:
            return None
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return torch.distributed.get_rank(), torch.distributed.get_world_size()
        return self._parent_process_group if torch.utils.data.get_worker_info() else None

    def _resolve_assignment(self) -> RankAssignment:
        if group := self._find_process_group():
            return replace(self.assignment, rank=group[0], world_size=group[1])
        return self.assignment

    def _count_before_workers_start(self) -> None:
        """A stream caches its count. Workers inherit it, and so do not recount in each epoch."""
        self.loader.count_total(self._resolve_assignment())


def _count_items(items: Iterator[Any], current: _Pass) -> Iterator[Any]:
    for item in items:
        current.step += 1
        yield item


def _convert_to_tensors(value: Any) -> Any:
    """Torch has no strings, so those become lists of `bytes`. A transform may return any type."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind in "OSU":
            return value.tolist()
        return torch.from_numpy(value if value.flags.carray else value.copy())
    if isinstance(value, dict):
        return {name: _convert_to_tensors(column) for name, column in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_convert_to_tensors, value))
    return torch.from_numpy(np.array(value)) if isinstance(value, np.number | np.bool_) else value
