"""Assigns whole groups to splits, so that each class is divided as near to the shares as possible.

This is Sainte-Laguë apportionment: a group goes to the split where it adds least to the chi-squared
distance between the class counts and their targets. Large groups go first, and ties in hash order.
"""

from collections.abc import Sequence

import numpy as np

from shardmill.core.features import Array, Indices
from shardmill.engine.survey_record import STRATUM_DTYPE

UNASSIGNED = -1


def merge_strata(parts: Sequence[Array]) -> Array:
    """Sums the counts of equal strata, and gives all strata of a group the split that any has."""
    strata = np.concatenate([np.empty(0, STRATUM_DTYPE), *parts])
    if not len(strata):
        return strata
    strata = strata[np.lexsort((strata["class"], strata["group"]))]
    starts, sizes = _find_runs(strata["group"])
    strata["split"] = np.repeat(np.maximum.reduceat(strata["split"], starts), sizes)
    starts, _ = _find_runs(strata[["group", "class"]])
    merged = strata[starts]
    merged["count"] = np.add.reduceat(strata["count"], starts)
    return np.asarray(merged)


def assign_strata(strata: Array, shares: Sequence[float]) -> None:
    """Sets the split of each of the merged `strata` that is `UNASSIGNED`."""
    if not len(strata):
        return
    splits, sizes, weights = strata["split"], strata["count"], 1 / np.maximum(shares, 1e-12)
    _, classes = np.unique(strata["class"], return_inverse=True)
    totals, is_assigned = np.bincount(classes, sizes), splits != UNASSIGNED
    counts = np.zeros((len(totals), len(shares)))
    np.add.at(counts, (classes[is_assigned], splits[is_assigned]), sizes[is_assigned])
    split_totals = counts.sum(axis=0)

    starts, lengths = _find_runs(strata["group"])
    group_sizes = np.add.reduceat(sizes, starts)
    large = np.flatnonzero((group_sizes > 1) & ~is_assigned[starts])
    for group in large[np.argsort(-group_sizes[large], kind="stable")].tolist():
        members = slice(starts[group], starts[group] + lengths[group])
        rows, added = classes[members], sizes[members]
        costs = (added / totals[rows]) @ (counts[rows] + added[:, np.newaxis] / 2) * weights
        splits[members] = split = np.lexsort((split_totals * weights, costs.round(9)))[0]
        counts[rows, split] += added
        split_totals[split] += group_sizes[group]

    # Groups of one sample are interchangeable within a class, so they are assigned together.
    singles = np.flatnonzero(splits == UNASSIGNED)
    singles = singles[np.argsort(classes[singles], kind="stable")]
    for indices in np.split(singles, _find_runs(classes[singles])[0][1:]) if len(singles) else ():
        order = np.argsort(split_totals * weights, kind="stable")
        added = counts[classes[indices[0]], order, np.newaxis] + np.arange(len(indices)) + 0.5
        costs = (added * weights[order, np.newaxis]).round(6)
        cheapest = np.argsort(costs, axis=None, kind="stable")[: len(indices)]
        splits[indices] = order[cheapest // len(indices)]
        split_totals += np.bincount(splits[indices], minlength=len(shares))


def _find_runs(values: Array) -> tuple[Indices, Indices]:
    """Returns the start and the length of each run of equal `values`."""
    starts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
    return starts, np.diff(starts, append=len(values))
