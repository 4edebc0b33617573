"""The reading methods that datasets and streams share: iteration, `batches`, `tf` and `torch`."""

import importlib.util
from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from typing import Any

from shardmill.core.columns import Columns, Sample, iterate_samples
from shardmill.core.errors import UsageError, create_missing_extra_error, format_suggestion
from shardmill.core.features import get_shape_feature_name
from shardmill.loaders.batch_iterator import BatchIterator
from shardmill.loaders.chunk_source import ChunkSource, Names, Transform, select_features
from shardmill.loaders.rank_assignment import (
    EpochRange,
    RankAssignment,
    create_assignment,
    validate_integer,
)
from shardmill.loaders.state import resume_assignment


class BaseLoader(ChunkSource):
    def __iter__(self) -> Iterator[Sample]:
        return chain.from_iterable(map(iterate_samples, self.read_chunks(RankAssignment())))

    def batches(
        self,
        size: int,
        *,
        shuffle: int | None = None,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        pad: bool = False,
        repeat: int | None = 1,
        transform: Transform | None = None,
    ) -> BatchIterator:
        """`repeat` epochs (None for no end), in batches of `size` samples.

        `shuffle` is a seed, which gives another order for each `epoch`. Ranks that agree on both
        get each sample once between them, in equally many batches. Unless `drop_last`, the last one
        or two of an epoch may be shorter. A feature whose shape varies comes as a list or, with
        `pad`, as one array padded with zeros, and with its true shapes as `NAME/shape`. `transform`
        maps each batch, on several threads.
        """
        validate_integer("The batch size", size, 1)
        _validate_transform(transform)
        if repeat is not None and (type(repeat) is not int or repeat < 0):
            raise UsageError(f"repeat is {repeat!r}. Give a number of epochs, or None for no end.")
        assignment = create_assignment(shuffle, epoch, rank, world_size, size, drop_last)
        return BatchIterator(self, assignment, pad, repeat, transform)

    def tf(
        self,
        batch_size: int | None = None,
        *,
        as_tuple: Names | None = None,
        shuffle: int | None = None,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        drop_last: bool = False,
        state: Mapping[str, Any] | None = None,
        native: bool = False,
    ) -> Any:
        """A `tf.data.Dataset` of dicts, or of tuples such as `as_tuple=("image", "label")`.

        With `shuffle`, every pass has a new order. With `batch_size`, shapes that vary are padded.
        With a loader's `state`, it holds the rest of that epoch. `native` uses TensorFlow's ops
        alone, which is slower but can be serialised.
        """
        require_framework("tensorflow", ".tf()")
        from shardmill.loaders import tensorflow

        self._validate_options(batch_size, as_tuple, pad=True)
        assignment = create_assignment(shuffle, epoch, rank, world_size, batch_size, drop_last)
        if state is not None:
            assignment = resume_assignment(self, assignment, state)
        self.validate_files(assignment)
        build_generator = partial(tensorflow.build_generator_chunks, self)
        chunks = (self.build_native_tf_chunks if native else build_generator)(assignment)
        items = tensorflow.build_pipeline(self, assignment, chunks, batch_size is not None)
        return items if as_tuple is None else items.map(lambda row: select_features(row, as_tuple))

    def validate_files(self, assignment: RankAssignment) -> None:
        """Raises what can be found before a pass, in which TensorFlow would wrap the error."""

    def build_native_tf_chunks(self, assignment: RankAssignment) -> Any:
        """`read_chunks` as a `tf.data.Dataset` with no Python. Features that vary are flat."""
        raise UsageError(
            "native=True requires one dataset of local TFRecord shards, with no shuffle and no "
            "state, since TensorFlow's reader cannot seek."
        )

    def torch(
        self,
        batch_size: int | None = None,
        *,
        as_tuple: Names | None = None,
        shuffle: int | None = None,
        epoch: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        pad: bool = False,
        transform: Transform | None = None,
    ) -> Any:
        """An `IterableDataset` of tensors that divides the samples among ranks and loader workers.

        Unless given, the rank is that of `torch.distributed` when iteration starts. All ranks get
        equally many items: if no division allows that, a rank repeats a sample, as it does with
        `DistributedSampler`. With `shuffle`, every pass has a new order. `batch_size`, with
        `DataLoader(batch_size=None)`, saves collating sample by sample. `transform` maps each item
        while it is a dict of numpy arrays, on several threads.
        """
        require_framework("torch", ".torch()")
        from shardmill.loaders import pytorch

        # A transform may add features.
        self._validate_options(batch_size, None if transform else as_tuple, pad)
        _validate_transform(transform)
        if (rank is None) != (world_size is None):
            raise UsageError("Give both rank and world_size, or neither.")
        detects_rank, is_batched = rank is None, batch_size is not None
        rank, world_size = (0, 1) if rank is None or world_size is None else (rank, world_size)
        assignment = create_assignment(shuffle, epoch, rank, world_size, batch_size, drop_last)
        return pytorch.TorchLoader(
            self, assignment, detects_rank, is_batched, pad, as_tuple, transform
        )

    def _validate_options(self, batch_size: int | None, as_tuple: Names | None, pad: bool) -> None:
        available = list(self.features)
        if batch_size is not None:
            validate_integer("The batch size", batch_size, 1)
            padded_names = [name for name in available if pad and self.features[name].varies]
            available += map(get_shape_feature_name, padded_names)
        if as_tuple is not None:
            validate_names(as_tuple, dict.fromkeys(available))


class SeekableLoader(BaseLoader):
    """Has a length, and can start at any position of an epoch."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_ranges(
        self, assignment: RankAssignment, ranges: Sequence[EpochRange]
    ) -> Iterator[Columns]:
        """Yields the samples of `ranges`, in the order for the seed, epoch and pass of `assignment`."""

    def count_total(self, assignment: RankAssignment) -> int:
        return len(self)

    def count_samples(self, assignment: RankAssignment) -> int:
        return len(range(*assignment.get_range(len(self))))

    def read_chunks(self, assignment: RankAssignment) -> Iterator[Columns]:
        plan = assignment.plan_batches(len(self))
        return self.read_ranges(assignment, assignment.list_ranges(plan, plan.start, plan.stop))


def choose_split(split: str | None, splits: Sequence[str], owner: str) -> str:
    """`split` is optional if there is only one. `owner` is the subject of error messages."""
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        raise UsageError(f"{owner} has the splits {', '.join(splits)}. Choose one with split=.")
    if split not in splits:
        hint = format_suggestion(split, splits)
        raise UsageError(f"{owner} has no split '{split}', only {', '.join(splits)}.{hint}")
    return split


def require_framework(framework: str, subject: str) -> None:
    if importlib.util.find_spec(framework) is None:
        raise create_missing_extra_error(subject, framework.partition("_")[0])


def _validate_transform(transform: object) -> None:
    if transform is not None and not callable(transform):
        raise UsageError(f"transform is {transform!r}, and must be a function of a dict of arrays.")


def validate_names(names: object, available: Collection[str]) -> None:
    if isinstance(names, str):
        if names not in available:
            hint = format_suggestion(names, available)
            raise UsageError(f"There is no feature '{names}', only {', '.join(available)}.{hint}")
    elif isinstance(names, Sequence) and names:
        for name in names:
            validate_names(name, available)
    else:
        raise UsageError(f"as_tuple takes names of features, such as ('x', 'y'), not {names!r}.")
