"""The `Step` protocol, base classes for steps on one feature, and `run_steps`."""

from collections.abc import Collection, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from typing import ClassVar, Protocol, Self, runtime_checkable

import numpy as np
import pydantic

from shardmill.core.batch import Batch, Note, Rejected
from shardmill.core.errors import UsageError, format_suggestion
from shardmill.core.features import Array, stack_samples
from shardmill.core.rejection_reason import RejectionReason

Outcome = Batch | Rejected | Note


@runtime_checkable
class Step(Protocol):
    """A deterministic function over a batch that changes values, or rejects samples with a reason.

    Unless `reads` is None, it must accept an empty batch, from which the engine infers the output
    schema without reading data.
    """

    @property
    def reads(self) -> frozenset[str] | None:
        """The input features, which it removes unless they are in `writes`. None means all."""

    @property
    def writes(self) -> frozenset[str]:
        """The output features."""

    @property
    def can_filter(self) -> bool:
        """Whether it can filter samples, and so must run in the scan, before shards are planned."""

    def __call__(self, batch: Batch) -> Iterable[Outcome]: ...


@dataclass
class SampleRejectedError(Exception):
    """Raised by `transform_values` to reject the samples in `sample_mask`, by default all."""

    reason: str
    detail: str
    sample_mask: Array | None = None
    values: Array | None = None
    """For each rejected sample, the value that failed."""

    @classmethod
    def from_mask(cls, mask: Array, values: Array, reason: str, detail: str) -> Self:
        """Rejects the samples with an element in `mask`, and records the first such value."""
        sample_mask = np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))
        count = int(sample_mask.sum())
        first_indices = mask[sample_mask].reshape(count, -1).argmax(axis=1)
        failed_values = values[sample_mask].reshape(count, -1)[np.arange(count), first_indices]
        return cls(reason, detail, sample_mask, failed_values)


@pydantic.dataclasses.dataclass(frozen=True)
class SingleFeatureStep:
    feature: str
    can_filter: ClassVar[bool] = False

    @property
    def reads(self) -> frozenset[str]:
        return frozenset([self.feature])

    @property
    def writes(self) -> frozenset[str]:
        return self.reads


@pydantic.dataclasses.dataclass(frozen=True)
class FeatureStep(SingleFeatureStep):
    """Transforms one feature. Samples that it rejects are filtered if `can_filter`, else invalid."""

    def transform_values(self, values: Array) -> Array:
        """Transforms samples of one shape, stacked on axis 0. May raise `SampleRejectedError`."""
        raise NotImplementedError

    def __call__(self, batch: Batch) -> Iterator[Outcome]:
        column = batch.arrays[self.feature]
        if isinstance(column, list):
            yield from self._transform_each_sample(batch, column)
            return
        try:
            transformed = self.transform_values(column)
        except SampleRejectedError as error:
            mask = np.ones(len(batch), bool) if error.sample_mask is None else error.sample_mask
            yield self._build_rejected(batch, np.flatnonzero(mask), error)
            if not mask.all():
                yield from self(batch.take(np.flatnonzero(~mask)))
        else:
            yield batch.replace_column(self.feature, transformed)

    def _transform_each_sample(self, batch: Batch, samples: list[Array]) -> Iterator[Outcome]:
        kept = {}
        for index, sample in enumerate(samples):
            try:
                kept[index] = self.transform_values(sample[np.newaxis])[0, ...]
            except SampleRejectedError as error:
                yield self._build_rejected(batch, np.array([index]), error)
        if kept:
            column = stack_samples([*kept.values()])
            yield batch.take(np.array([*kept])).replace_column(self.feature, column)

    def _build_rejected(self, batch: Batch, indices: Array, error: SampleRejectedError) -> Rejected:
        # A filter that gives no mask could not evaluate its condition, so the data is invalid.
        is_invalid = not self.can_filter or error.sample_mask is None
        detail = f"'{self.feature}' {error.detail}"
        return Rejected(batch.keys.take(indices), error.reason, detail, is_invalid, error.values)


def require_numbers(values: Array, kinds: str = "biuf") -> None:
    if values.dtype.kind not in kinds:
        actual = "text" if values.dtype.kind == "O" else values.dtype.name
        detail = f"is {actual}, and this step needs real numbers"
        raise SampleRejectedError(RejectionReason.WRONG_DTYPE, detail)


def require_features(names: Iterable[str], available: Collection[str], subject: str) -> None:
    for name in sorted(set(names).difference(available)):
        problem = f"{subject} names '{name}', which is not a feature."
        listing = f"The features there are: {', '.join(sorted(available)[:30])}."
        raise UsageError(f"{problem}{format_suggestion(name, available)} {listing}")


def run_steps(steps: Sequence[Step], batch: Batch, *, partial: bool = False) -> Iterator[Outcome]:
    """Runs the steps in order. On a `partial` batch, those that lack their features are skipped."""
    pending: list[tuple[int, Iterator[Outcome]]] = [(0, iter([batch]))]
    while pending:
        step_index, outcomes = pending[-1]
        if (outcome := next(outcomes, None)) is None:
            pending.pop()
        elif not isinstance(outcome, Batch) or step_index == len(steps):
            yield outcome
        else:
            pending.append((step_index + 1, iter(_run_step(steps[step_index], outcome, partial))))


def _run_step(step: Step, batch: Batch, partial: bool) -> Iterable[Outcome]:
    reads = step.reads or frozenset()
    if partial and not batch.arrays.keys() >= reads:
        skipped = reads | step.writes
        return [Batch({k: v for k, v in batch.arrays.items() if k not in skipped}, batch.keys)]
    _validate_features(step, reads, batch.arrays.keys())
    return step(batch)


def _validate_features(step: Step, reads: frozenset[str], available: Set[str]) -> None:
    if not available >= reads:
        require_features(reads, available, f"The step {type(step).__name__}")
    for name in step.writes.difference(reads):
        if name in available:
            problem = f"The step {type(step).__name__} would replace the feature '{name}'."
            raise UsageError(f"{problem} Drop or rename that one first.")


def get_output_names(steps: Sequence[Step], features: Iterable[str]) -> set[str] | None:
    """Returns the output feature names, or None if they depend on a Python function."""
    names = set(features)
    for step in steps:
        if step.reads is None:
            return None
        _validate_features(step, step.reads, names)
        names = (names - step.reads) | step.writes
    return names


def get_required_names(steps: Sequence[Step], output_names: Iterable[str]) -> set[str]:
    """Returns the input features that `output_names` and the filters depend on."""
    names = set(output_names)
    for step in reversed(steps):
        if step.can_filter or step.writes & names:
            names = (names - step.writes) | (step.reads or frozenset())
    return names
