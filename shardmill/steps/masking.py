"""Propagates the masks and tilings of a `MaskedBatch` through steps."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from shardmill.core import masks
from shardmill.core.batch import Batch, Key
from shardmill.core.errors import ShardmillError
from shardmill.core.features import Array, Column, stack_samples, take_samples
from shardmill.core.masks import MISSING, PADDING, VALID, MaskedBatch, Tiling, attach_masks
from shardmill.steps.array_ops import Cast, Clip, Drop, Reshape, Slice, Transpose
from shardmill.steps.base import FeatureStep, Outcome, Step, run_steps
from shardmill.steps.user_functions import Filter, FlatMap
from shardmill.steps.validators import ExpectDtype, ExpectFinite, ExpectShape, InRange, MinNonzero

_INDEXING_STEPS = (Slice, Transpose, Reshape)
_VALUE_CHECKS = (MinNonzero, InRange, ExpectFinite)
_MASK_PRESERVING_STEPS = (Cast, Clip, ExpectDtype, ExpectShape, *_VALUE_CHECKS)

_INDEX_COLUMN = "\0index"
"""A temporary feature that identifies the samples that a step kept."""

_Outputs = dict[tuple[Key, str], Array]
"""The output of a step for one input sample, by output key and feature name."""


def track_masks(steps: Sequence[Step], *, partial: bool = False, normalized: bool) -> list[Step]:
    """Returns steps that are equivalent to `steps`, and keep masks aligned with their features.

    `partial` is as for `run_steps`. `normalized` is whether the masks are used after the last step.
    """
    return [_TrackedSteps(tuple(steps), partial, normalized)] if steps else []


def run_elementwise_step(step: Step, batch: MaskedBatch) -> Iterator[Outcome]:
    """Runs a built-in step that may reject samples, and moves no element within a sample."""
    indexed = Batch({**batch.arrays, _INDEX_COLUMN: np.arange(len(batch))}, batch.keys)
    for outcome in run_steps([step], indexed):
        if isinstance(outcome, Batch):
            indices = np.asarray(outcome.arrays.pop(_INDEX_COLUMN))
            kept = indices if len(indices) < len(batch) else slice(None)
            new_masks = {name: take_samples(mask, kept) for name, mask in batch.masks.items()}
            outcome = attach_masks(outcome, new_masks, batch.tilings)
        yield outcome


@dataclass(frozen=True)
class _TrackedSteps:
    steps: tuple[Step, ...]
    partial: bool
    normalized: bool
    reads: ClassVar[None] = None
    writes: ClassVar[frozenset[str]] = frozenset()
    can_filter: ClassVar[bool] = True

    def __call__(self, batch: Batch, start: int = 0) -> Iterator[Outcome]:
        if start == len(self.steps) or not isinstance(batch, MaskedBatch):
            yield from run_steps(self.steps[start:], batch, partial=self.partial)
            return
        for outcome in self._run_step(start, batch):
            yield from self(outcome, start + 1) if isinstance(outcome, Batch) else [outcome]

    def _run_step(self, index: int, batch: MaskedBatch) -> Iterator[Outcome]:
        step = self.steps[index]
        if isinstance(step, Filter):  # It only calls `batch.take`, which keeps masks.
            return run_steps([step], batch)
        if isinstance(step, Drop) or not batch.arrays.keys() >= (step.reads or frozenset()):
            return self._run_renaming_step(step, batch)
        if isinstance(step, _INDEXING_STEPS):
            return _run_indexing_step(step, batch)
        if isinstance(step, _VALUE_CHECKS) and step.feature in batch.masks:
            return _check_without_padding(step, batch)
        if isinstance(step, _MASK_PRESERVING_STEPS):
            return run_elementwise_step(step, batch)
        is_checked = any(isinstance(later, _VALUE_CHECKS) for later in self.steps[index + 1 :])
        if self.normalized or is_checked:
            return _run_inferring_masks(step, batch)
        return run_steps([step], Batch(batch.arrays, batch.keys))

    def _run_renaming_step(self, step: Step, batch: MaskedBatch) -> Iterator[Outcome]:
        """Runs `Drop`, `Rename` or a skipped step. These keep every sample and every value."""
        (result,) = run_steps([step], Batch(batch.arrays, batch.keys), partial=self.partial)
        assert isinstance(result, Batch)
        old_names = dict.fromkeys(step.writes, step.feature) if isinstance(step, Drop) else {}

        def rename_keys[T](values: Mapping[str, T]) -> dict[str, T]:
            names = ((name, old_names.get(name, name)) for name in result.arrays)
            return {name: values[old_name] for name, old_name in names if old_name in values}

        yield attach_masks(result, rename_keys(batch.masks), rename_keys(batch.tilings))


def _run_indexing_step(step: FeatureStep, batch: MaskedBatch) -> Iterator[Outcome]:
    name = step.feature
    for outcome in run_elementwise_step(step, batch):
        if isinstance(outcome, MaskedBatch):
            new_masks, tilings = dict(outcome.masks), dict(outcome.tilings)
            if name in new_masks:
                (indexed,) = step(Batch({name: new_masks[name]}, outcome.keys))
                assert isinstance(indexed, Batch)
                new_masks[name] = indexed.arrays[name]
            if name in tilings:
                tilings[name] = replace(tilings[name], steps=(*tilings[name].steps, step))
            outcome = attach_masks(outcome, new_masks, tilings)
        yield outcome


def _check_without_padding(step: FeatureStep, batch: MaskedBatch) -> Iterator[Outcome]:
    """Runs a filter or an expectation on the elements that are not padding."""
    column, mask = batch.arrays[step.feature], batch.masks[step.feature]
    has_padding = masks.find_samples_with(mask, PADDING)
    unpadded, padded = np.flatnonzero(~has_padding), np.flatnonzero(has_padding)
    stripped: Column = [np.asarray(column[index])[mask[index] != PADDING] for index in padded]
    is_kept = np.zeros(len(batch), bool)
    for indices, values in (unpadded, take_samples(column, unpadded)), (padded, stripped):
        subset = Batch({step.feature: values, _INDEX_COLUMN: indices}, batch.keys.take(indices))
        for outcome in step(subset) if len(subset) else ():
            if isinstance(outcome, Batch):
                is_kept[outcome.arrays[_INDEX_COLUMN]] = True
            else:
                yield outcome
    if is_kept.any():
        yield batch if is_kept.all() else batch.take(np.flatnonzero(is_kept))


def _run_inferring_masks(step: Step, batch: MaskedBatch) -> Iterator[Outcome]:
    """Runs a step whose effect on elements is unknown, such as a `Map`, and masks its output."""
    for outcome in _run_locating_masks(step, batch):
        if isinstance(outcome, Batch) and batch.tilings and not isinstance(step, FlatMap):
            tilings = _infer_tilings(batch, outcome)
            outcome = attach_masks(outcome, masks.get_masks(outcome), tilings)
        yield outcome


def _infer_tilings(batch: MaskedBatch, output: Batch) -> dict[str, Tiling]:
    """Records for each tiled feature whether `output` has the values that `batch` had."""
    order = np.argsort(batch.keys.row)
    indices = order[batch.keys.row.searchsorted(output.keys.row, sorter=order)]
    tilings = {}
    for name in batch.tilings.keys() & output.arrays.keys():
        tiling, before = batch.tilings[name], take_samples(batch.arrays[name], indices)
        is_same = tiling.function_effect != "changed" and _are_equal(before, output.arrays[name])
        tilings[name] = replace(tiling, function_effect="unchanged" if is_same else "changed")
    return tilings


def _are_equal(before: Column, after: Column) -> bool:
    if isinstance(before, list) or isinstance(after, list):
        return all(map(_are_equal, before, after))
    return after.dtype.kind in "biufc" and np.array_equal(before, after, equal_nan=True)


def _run_locating_masks(step: Step, batch: MaskedBatch) -> Iterator[Outcome]:
    is_masked = np.zeros(len(batch), bool)
    for column, code in itertools.product(batch.masks.values(), (MISSING, PADDING)):
        is_masked |= masks.find_samples_with(column, code)
    input_indices = {batch.keys[index]: index for index in np.flatnonzero(is_masked).tolist()}
    run_probes = functools.lru_cache(maxsize=1)(functools.partial(_run_probes, step, batch))
    create_mask = functools.partial(np.full_like, fill_value=VALID, dtype=VALID.dtype, order="C")
    for outcome in run_steps([step], Batch(batch.arrays, batch.keys)):
        if not isinstance(outcome, Batch) or not input_indices:
            yield outcome
            continue
        new_masks = {n: masks.map_columns(create_mask, c) for n, c in outcome.arrays.items()}
        masked_names = set()
        is_candidate = np.isin(outcome.keys.row, batch.keys.row[is_masked])
        for output_index in np.flatnonzero(is_candidate).tolist():
            key = outcome.keys[output_index]
            index = input_indices.get(key, input_indices.get(key._replace(part=None)))
            if index is None:
                continue
            for name, column in outcome.arrays.items():
                values = _get_sample(column, output_index)
                mask = _get_sample(new_masks[name], output_index)
                # An element stays missing if its feature name, position and value are unchanged.
                if name in batch.masks and batch.masks[name][index].shape == values.shape:
                    is_unchanged = _get_sample(batch.arrays[name], index) == values
                    mask[(batch.masks[name][index] == MISSING) & is_unchanged] = MISSING
                _mark_padding(mask, values, [probe.get((key, name)) for probe in run_probes(index)])
                if mask.any():
                    masked_names.add(name)
        yield attach_masks(outcome, {name: new_masks[name] for name in masked_names}, {})


def _get_sample(column: Column, index: int) -> Array:
    """Returns a view, also of a scalar."""
    return column[index] if isinstance(column, list) else column[index, ...]


def _mark_padding(mask: Array, values: Array, probes: list[Array | None]) -> None:
    """Marks the elements that change with the padding, and do not change with the data.

    Output values alone do not show where padding is: a flipped tile can equal an inverted one.
    """
    comparable = [probe for probe in probes if probe is not None and probe.shape == values.shape]
    if values.ndim and values.dtype.kind in "biufc" and len(comparable) == 2:
        same_with_other_padding, same_with_other_data = (
            (probe == values) | ((probe != probe) & (values != values)) for probe in comparable
        )
        mask[same_with_other_data & ~same_with_other_padding] = PADDING


def _run_probes(step: Step, batch: MaskedBatch, index: int) -> list[_Outputs]:
    """Returns the outputs for a sample with other padding and with other data, if it is padded."""
    paddings = {name: np.asarray(mask[index] == PADDING) for name, mask in batch.masks.items()}
    paddings = {name: is_padding for name, is_padding in paddings.items() if is_padding.any()}
    if not paddings:
        return []
    sample = batch.take(slice(index, index + 1))
    probes = []
    for alters_padding in (True, False):
        arrays = dict(sample.arrays)
        for name, is_padding in paddings.items():
            values = _get_sample(arrays[name], 0)
            arrays[name] = stack_samples([_alter_values(values, is_padding == alters_padding)])
        outputs: _Outputs = {}
        # The function may reject the altered sample. Its padding then cannot be located.
        with contextlib.suppress(ShardmillError), np.errstate(all="ignore"):
            for outcome in run_steps([step], Batch(arrays, sample.keys)):
                if isinstance(outcome, Batch):
                    for name, row in itertools.product(outcome.arrays, range(len(outcome))):
                        outputs[outcome.keys[row], name] = _get_sample(outcome.arrays[name], row)
        probes.append(outputs)
    return probes


def _alter_values(values: Array, is_selected: Array) -> Array:
    """Changes each selected element, to zero or to a value that occurs in `values` if possible."""
    nonzero = values[np.isfinite(values) & (values != 0)]
    largest = nonzero[np.abs(nonzero).argmax()] if nonzero.size else values.dtype.type(1)
    altered = np.where(values == largest, values.dtype.type(0), largest)
    return np.where(is_selected, altered, values)
