"""Measures the features of each split, and renders the report's template."""

import math
import posixpath
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
import yaml

from shardmill.core.columns import count_samples_in_columns, flatten_values
from shardmill.core.features import STRING, Array, Column, Field, format_shape
from shardmill.core.statistics import MomentsAccumulator
from shardmill.core.task_context import TaskContext
from shardmill.core.tuning import TUNING
from shardmill.core.units import format_count, format_size
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.value_types import get_value_types
from shardmill.loaders.dataset import Dataset
from shardmill.loaders.rank_assignment import RankAssignment
from shardmill.report.graphics import (
    compute_histogram,
    extract_image,
    render_thumbnail,
    render_thumbnails,
)

_MAX_THUMBNAILS = 8
_MAX_RENDERED_FEATURES = 24
_MAX_SHOWN_LABELS = 8
_MAX_SHOWN_CLASSES = 100
_COLOUR_COUNT = 6
_MAX_SAMPLED_VALUES = 4_000_000
"""The number of values, over all features, that are sampled for the histograms of a split."""
_MAX_LABELS = 1000
_MAX_LABEL_BYTES = 60


class FeatureProfile:
    """The statistics of one feature: for strings of their length, for complex of the magnitude."""

    def __init__(
        self, field: Field, total_records: int, max_values: int, classes: Sequence[str] | None
    ) -> None:
        self._field = field
        self.classes = classes
        """The names of the classes, as far as they are known, if the feature is a label."""
        self._values_per_record = max_values / total_records
        self.moments = MomentsAccumulator((), spread=True)
        self._random = np.random.default_rng(0)
        self.values: list[Array] = []
        """Finite values, chosen at random if there are many."""
        self.image_total: Any = 0.0
        """The sum of all samples, if they are images."""
        self.record_count = 0
        self.labels: Counter[bytes] | None = (
            Counter() if field.dtype == STRING or classes is not None else None
        )
        """The count of each string or class, or None once they exceed the label limits."""

    def add_column(self, column: Column) -> None:
        flat = flatten_values(column)
        if self._field.dtype == STRING:
            strings = flat.tolist()
            flat = np.fromiter(map(len, strings), np.int64, len(strings))
            if self.labels is not None:
                self.labels.update(strings)
                if len(self.labels) > _MAX_LABELS or flat.max(initial=0) > _MAX_LABEL_BYTES:
                    self.labels = None
        elif self.labels is not None:
            names = dict(enumerate(self.classes or ()))
            for value, count in Counter(flat.tolist()).items():
                self.labels[str(names.get(value, value)).encode(errors="backslashreplace")] += count
            if len(self.labels) > _MAX_LABELS:
                self.labels = None
        if flat.dtype.kind == "c":
            flat = np.abs(flat)
        self.moments.add_column(flat)
        sample_size = math.ceil(self._values_per_record * len(column))
        if len(flat) > sample_size:
            flat = flat[self._random.integers(len(flat), size=sample_size)]
        self.values.append(flat[np.isfinite(flat)])
        self.record_count += len(column)
        is_array = isinstance(column, np.ndarray) and column.ndim > 2
        if is_array and (image := extract_image(column[0])) is not None:
            with np.errstate(over="ignore", invalid="ignore"):
                total = extract_image(np.sum(column, 0, np.float64)) if len(column) > 1 else image
                self.image_total += np.asarray(total, np.float64)


_Profiles = Mapping[str, FeatureProfile]


def _measure_split(dataset: Dataset, measure_all: bool, context: TaskContext) -> _Profiles:
    """Measures all records, or a random subset of about `TUNING.report_sample_bytes`."""
    raw_size = sum(reader.raw_size for reader in dataset.shards)
    subset_count = min(math.ceil(raw_size / TUNING.report_sample_bytes), len(dataset))
    world_size = 1 if measure_all else subset_count
    assignment = RankAssignment(seed=0 if world_size > 1 else None, world_size=world_size)
    count = dataset.count_samples(assignment)
    limit = min(_MAX_SAMPLED_VALUES // len(dataset.features), 200_000)
    classes: dict[str, Sequence[str] | None] = {dataset.manifest.recipe.get("stratify", ""): ()}
    value_types = get_value_types(dataset.manifest)
    classes |= {name: keys["classes"] for name, keys in value_types.items() if keys.get("classes")}
    profiles = {
        name: FeatureProfile(f, count, limit, classes.get(name))
        for name, f in dataset.features.items()
    }
    context.report_progress("measure", total=count)
    for chunk in dataset.read_chunks(assignment):
        for name, column in chunk.items():
            profiles[name].add_column(column)
        context.report_progress("measure", count_samples_in_columns(chunk))
    return profiles


def render_report(
    directory: str, manifest: Manifest, reasons: list[Any], measure_all: bool, context: TaskContext
) -> bytes:
    """The HTML page. `reasons` are from `list_reasons`, and `measure_all` disables sampling."""
    splits = manifest.splits
    datasets = {split: Dataset(directory, manifest, split) for split in splits if splits[split]}
    measured = {split: _measure_split(datasets[split], measure_all, context) for split in datasets}
    yaml_options: Any = {"sort_keys": False, "allow_unicode": True, "default_flow_style": None}
    loader, undefined = jinja2.PackageLoader("shardmill.report", "."), jinja2.StrictUndefined
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=undefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(size=format_size, count_of=format_count)
    environment.filters.update(number=_format_number, shape=format_shape)
    page = environment.get_template("page.html").render(
        name=posixpath.basename(directory),
        manifest=manifest,
        splits=splits,
        colours={split: index % _COLOUR_COUNT for index, split in enumerate(splits)},
        measured={split: next(iter(p.values())).record_count for split, p in measured.items()},
        reasons=reasons,
        features=_describe_features(datasets, measured) if datasets else [],
        recipe=yaml.safe_dump(manifest.recipe, **yaml_options),
    )
    return page.encode(errors="backslashreplace")


def _describe_features(
    datasets: Mapping[str, Dataset], measured: Mapping[str, _Profiles]
) -> Iterator[dict[str, Any]]:
    dataset = next(iter(datasets.values()))
    thumbnails = _render_samples(datasets)
    for name, feature in dataset.features.items():
        profiles = {split: measured[split][name] for split in measured}
        values = {split: np.concatenate(p.values, dtype=float) for split, p in profiles.items()}
        moments = {split: p.moments.get_moments() for split, p in profiles.items()}
        means = {split: p.image_total / p.record_count for split, p in profiles.items()}
        method = dataset.manifest.recipe.get("normalize", {}).get(name, {}).get("method")
        recorded = None if method == "none" else dataset.statistics.get(name)
        if recorded and recorded.mean.shape == feature.shape and len(feature.shape) > 1:
            means = {"before": recorded.mean}  # The mean after normalisation is only noise.
        yield {
            "name": name,
            "feature": feature,
            "statistics": {split: moments[split].compute_statistics() for split in moments},
            "recorded": recorded,  # The statistics before normalisation.
            "histogram": compute_histogram(values),
            "has_classes": next(iter(profiles.values())).classes is not None,
            "labels": _compute_label_frequencies(profiles),
            "means": render_thumbnails(means),
            "thumbnails": thumbnails.get(name, []),
        }


def _render_samples(datasets: Mapping[str, Dataset]) -> dict[str, list[tuple[str, str, str]]]:
    """For each feature, the split, the source and the thumbnail URL of a few samples."""
    thumbnails: dict[str, list[tuple[str, str, str]]] = {}
    for split, dataset in datasets.items():
        count = min(max(_MAX_THUMBNAILS // len(datasets), 1), len(dataset))
        for index in (len(dataset) * (2 * np.arange(count) + 1) // (2 * count)).tolist():
            for name, value in dataset[index].items():
                is_in_limit = name in thumbnails or len(thumbnails) < _MAX_RENDERED_FEATURES
                if is_in_limit and (url := render_thumbnail(value)):
                    thumbnails.setdefault(name, []).append((split, str(dataset.source(index)), url))
    return thumbnails


def _compute_label_frequencies(profiles: _Profiles) -> dict[str, dict[str, float]]:
    counts = {split: profile.labels for split, profile in profiles.items() if profile.labels}
    if len(counts) < len(profiles):
        return {}
    has_classes = next(iter(profiles.values())).classes is not None
    limit = _MAX_SHOWN_CLASSES if has_classes else _MAX_SHOWN_LABELS
    commonest = (label for c in counts.values() for label, _ in c.most_common(limit))
    return {
        label.decode(errors="backslashreplace"): {
            split: counter[label] / counter.total() for split, counter in counts.items()
        }
        for label in list(dict.fromkeys(commonest))[:limit]
    }


def _format_number(value: Any) -> str:
    """A short form of one number, or the range of an array of them."""
    values = np.asarray(value, np.float64)
    if values.size > 1 and values.min() != values.max():
        return f"{_format_number(values.min())} to {_format_number(values.max())}"
    number = float(values.flat[0]) if values.size else 0.0
    # Four digits would show all timestamps as one number.
    is_exact = (number.is_integer() or abs(number) >= 1e3) and abs(number) < 2**53
    return f"{round(number):,}" if is_exact else f"{number:.4g}"
