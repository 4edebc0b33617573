"""Updates a published manifest: migrates format version 1, and extends features for an append.

Version 1 records no units, code tables or image modes.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill import storage
from shardmill.core.batch import InputFile
from shardmill.core.errors import ShardmillError, UsageError
from shardmill.core.features import Field
from shardmill.dataset.manifest import PYTHON_VERSION, Manifest
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.files import stat_input_file
from shardmill.engine.match.listing import read_entries
from shardmill.input_formats.time_units import is_time_point
from shardmill.sources.array_source import ArraySource
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.layout_inference.image_modes import derive_image_mode, resolve_image_modes
from shardmill.sources.layout_inference.value_types import FeatureRequirements, infer_value_types
from shardmill.steps.lineage import get_source_name, list_float_casts
from shardmill.steps.notation import BUILT_IN_STEPS, parse_steps


class OutdatedDatasetError(ShardmillError):
    """The dataset opens, but this release would convert its inputs to other records."""

    @classmethod
    def from_change(cls, directory: str, change: str) -> "OutdatedDatasetError":
        return cls(
            f"{directory} was written by shardmill 0.1, and its inputs now give other records: "
            f"{change.rstrip('.')}. It still opens. Convert it again with --overwrite."
        )


def get_version_1_source(manifest: Manifest) -> ArraySource | None:
    """None for a later version, and for pipelines whose input formats have not changed."""
    has_layout = "source" not in manifest.recipe and "features" in manifest.recipe
    if manifest.format_version > 1 or not has_layout:
        return None
    keys = manifest.recipe.keys() & ArraySource.model_fields.keys()
    return ArraySource.model_validate({key: manifest.recipe[key] for key in keys})


def list_recorded_files(
    directory: str, manifest: Manifest, source: ArraySource, root: str
) -> list[InputFile]:
    """The dataset's input files that still exist below `root` with their recorded sizes."""
    files = []
    for entry in read_entries(directory, manifest):
        file = stat_input_file(source, root, entry.key)
        sizes = [info.size for info in (file.info, *file.companions)]
        if file.info.exists and sizes == [state.size for state in entry.states]:
            files.append(file)
    return files


def migrate_manifest(
    directory: str, manifest: Manifest, root: str, new_files: Sequence[InputFile] = ()
) -> Manifest:
    """`manifest` with the value types of its input files or, if those are gone, of `new_files`."""
    source = get_version_1_source(manifest)
    if source is None or not isinstance(source.features, dict):
        return manifest
    recorded_files = list_recorded_files(directory, manifest, source, root)
    step_entries = manifest.recipe.get("steps", [])
    origins = dict(source.features)
    if recorded_files:
        try:
            origins = resolve_image_modes(source, origins, recorded_files)
        except UsageError as error:
            raise OutdatedDatasetError.from_change(directory, str(error)) from None
    elif source.decode and not step_entries:
        for name in origins.keys() & manifest.features.keys():
            feature = manifest.features[name]
            stored = Field(manifest.normalized_from.get(name, feature.dtype), feature.shape)
            origins[name] = derive_image_mode(origins[name], stored)

    steps = parse_steps([entry for entry in step_entries if min(entry) in BUILT_IN_STEPS], None)
    requirements = FeatureRequirements(
        frozenset(get_source_name(steps, name) for name in manifest.normalized_from),
        list_float_casts(steps) if len(steps) == len(step_entries) else frozenset(),
    )
    source = source.model_copy(update={"features": origins})
    origins = infer_value_types(source, recorded_files or new_files, requirements)
    if new_files and len(recorded_files) < manifest.inputs.files:
        # Deleted inputs are taken to have had the unit and codes that all of several others have.
        files = list({file.key: file for file in (*recorded_files, *new_files)}.values())
        all_origins = infer_value_types(source, files, requirements)
        last_origins = infer_value_types(source, new_files[-1:], requirements)
        for name, origin in all_origins.items():
            is_constant = len(files) > 1 and origin == last_origins[name]
            if (is_time_point(origin.units) or origin.codes) and not is_constant:
                raise OutdatedDatasetError(
                    f"{directory} was written by shardmill 0.1, which did not record the time unit "
                    f"or code table of '{name}', and some of its inputs are gone. It still opens. "
                    "Append to a new --output, or restore those inputs and convert again with "
                    "--overwrite."
                )
    return replace_origins(manifest, origins)


def replace_origins(manifest: Manifest, origins: Mapping[str, Origin]) -> Manifest:
    features = {n: o.model_dump(mode="json", exclude_defaults=True) for n, o in origins.items()}
    return manifest.model_copy(update={"recipe": manifest.recipe | {"features": features}})


def migrate_settings_hash(manifest: Manifest, job: JobSpec, settings_hash: str) -> Manifest:
    """Version 1 hashed the class names of the ready pipelines, so their settings are compared."""
    if manifest.format_version > 1 or manifest.pipeline in ("convert", "scenes"):
        return manifest
    is_same = (
        set(job.list_changed_settings(manifest)) <= {"features"}
        and job.description.get("source") == manifest.recipe.get("source")
        and list(job.inputs.split_globs) == list(manifest.recipe.get("split_inputs", ()))
    )
    return manifest.model_copy(update={"settings_hash": settings_hash}) if is_same else manifest


def migrate_for_reading(directory: str, manifest: Manifest, root: str | None = None) -> Manifest:
    """Like `migrate_manifest`, for a caller that adds nothing to the dataset, outdated or not."""
    with contextlib.suppress(OutdatedDatasetError, storage.DeniedError):
        # A local directory's manifest does not get to open a connection on its own.
        if root or storage.is_remote(directory) or not storage.is_remote(manifest.inputs.root):
            return migrate_manifest(directory, manifest, root or manifest.inputs.root)
    return manifest


def validate_python_version(directory: str, manifest: Manifest, steps: Sequence[Any]) -> None:
    """Raises if `steps`, as a manifest spells them, may differ only by their Python version."""
    recorded = manifest.recipe.get("steps", [])
    if manifest.python_version == PYTHON_VERSION or recorded == list(steps):
        return
    old, new = ([s.get("python", {}).get("name", s) for s in items] for items in (recorded, steps))
    if old == new:
        version = f"Python {manifest.python_version}" if manifest.python_version else None
        raise ShardmillError(
            f"The Python steps of {directory} were fingerprinted on "
            f"{version or 'another Python version, or have changed since'}. Python "
            f"{PYTHON_VERSION} cannot tell whether their code is the same. The dataset still "
            "opens. Convert it again with --overwrite."
        )


_ADDABLE_KEYS = {"units", "calendar", "fill_value"}


def extend_origins(job: JobSpec, manifest: Manifest) -> Manifest | None:
    """`manifest` with the classes, codes, units and fill values that `job` adds to its features.

    None if `job.source.features` differs from those in any other way.
    """
    recorded = manifest.recipe.get("features")
    layout = job.source
    if not (isinstance(layout, Layout) and isinstance(layout.features, dict) and recorded):
        return None
    origins = {name: Origin.model_validate(keys) for name, keys in recorded.items()}
    prefixes = tuple(f"{name}/" for name in layout.features)
    covered = {name for name in origins if f"{name}/".startswith(prefixes)}
    if covered | {attr.replace("@", "/").strip("/") for attr in layout.attrs} != origins.keys():
        return None
    for name, origin in layout.features.items():
        keys = origin.model_dump(exclude_defaults=True)
        if name not in origins:
            if not any(other_name.startswith(f"{name}/") for other_name in origins):
                return None
            continue
        old = origins[name]
        # The only array of a file has no path, regardless of its name in the recipe.
        path = keys.pop("path", "")
        classes, codes = keys.pop("classes", old.classes), keys.pop("codes", old.codes)
        unset_keys = [key for key in _ADDABLE_KEYS & keys.keys() if getattr(old, key) is None]
        added = {key: keys.pop(key) for key in unset_keys}
        added["strict_units"] = old.strict_units and origin.units is None
        is_same = all(getattr(old, key) == value for key, value in keys.items())
        is_same &= added.get("fill_value") != "nan"  # It would change the dtype.
        is_same &= path == old.path or {path, old.path} <= {"", "image", "data"}
        is_same &= (origin.file, origin.attr, origin.part) == (old.file, old.attr, old.part)
        is_same &= origin.read_as == old.read_as
        is_same &= (classes or ())[: len(old.classes or ())] == (old.classes or ())
        if not (is_same and (old.codes or {}).items() <= (codes or {}).items()):
            return None
        origins[name] = old.model_copy(update={**added, "classes": classes, "codes": codes})
    return replace_origins(manifest, origins)
