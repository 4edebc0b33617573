"""Loads the statistics that the recipe's `statistics` key provides."""

from collections.abc import Mapping

from shardmill.core.errors import UsageError
from shardmill.core.statistics import Statistics
from shardmill.dataset.manifest import load_manifest
from shardmill.dataset.side_files import read_statistics
from shardmill.engine.job_spec import JobSpec
from shardmill.steps.normalization import Normalization


def load_given_statistics(job: JobSpec) -> Mapping[str, Statistics] | None:
    features, origin = job.normalizer.features, job.normalizer.statistics
    if origin is None:
        return None
    if callable(origin):
        statistics = origin()
    else:
        manifest = load_manifest(origin)
        statistics = read_statistics(origin, manifest)
        for name, recorded in manifest.recipe.get("normalize", {}).items():
            if name in features:
                rank = len(manifest.features[name].shape)
                recorded_axes = Normalization.model_validate(recorded).get_kept_axes(rank)
                if recorded_axes != (axes := features[name].get_kept_axes(rank)):
                    raise UsageError(
                        f"{origin} has statistics of '{name}' along the axes {list(recorded_axes)}, "
                        f"and this run normalises along {list(axes)}."
                    )
    if not features:
        raise UsageError("Statistics are given, but no feature is normalised. Add --normalize.")
    if missing := features.keys() - statistics.keys():
        raise UsageError(
            f"{origin} has no statistics for '{min(missing)}'. "
            "Take them from a dataset in which that feature was normalised."
        )
    return {name: statistics[name] for name in features}
