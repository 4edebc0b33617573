"""Describes where the arrays of a file, group or dataset are physically stored."""

from shardmill.core.batch import SourceLocation
from shardmill.core.errors import Invalid
from shardmill.sources.base import SampleStorage, StorageRegion
from shardmill.sources.grids import Arrays
from shardmill.sources.layout import Layout
from shardmill.sources.opened_input import OpenedInput, resolve_feature_path
from shardmill.sources.sample_arrays import SampleArrays

_MIN_DOMINANT_FRACTION = 0.9
"""Above that of a shared float64 coordinate beside one byte of data."""


def has_own_array(contents: SampleArrays) -> bool:
    """Whether some array is exclusive to these samples, so that the others are only shared inputs."""
    arrays = _select_identifying_arrays(contents)
    unaliased = [contents.origins[name] for name in arrays if not arrays[name].stored.references]
    is_local = (not (origin.file or origin.path.startswith("/")) for origin in unaliased)
    return len(unaliased) == len(arrays) or any(is_local)


def get_sample_storage(contents: SampleArrays) -> SampleStorage:
    features = {}
    for name, array in _select_identifying_arrays(contents).items():
        origin, references = contents.origins[name], array.stored.references
        file_path = contents.opened.get_file_info(origin.file).path
        path = resolve_feature_path(contents.location, origin.path)
        regions = tuple(StorageRegion(r.file.path, r.path, r.address, r.bounds) for r in references)
        features[name] = regions or (StorageRegion(file_path, path, None, None),)
    return SampleStorage(contents.location, features, contents.grid is not None)


def read_sample_storage(layout: Layout, location: SourceLocation) -> SampleStorage | None:
    """Opens the file of `location`. None if it holds no valid samples."""
    try:
        with OpenedInput(layout, location.file) as opened:
            contents = SampleArrays(opened, location.path, layout.origins)
            contents.divide_into_samples()
            return get_sample_storage(contents)
    except Invalid:
        return None


def _select_identifying_arrays(contents: SampleArrays) -> Arrays:
    """Omits empty arrays, scalars that every row repeats, and labels beside one dominant array."""
    arrays = contents.divided_arrays or contents.feature_arrays
    total_bytes = sum(array.inline_bytes for array in arrays.values())
    for name, array in contents.divided_arrays.items():
        if array.inline_bytes > _MIN_DOMINANT_FRACTION * total_bytes:
            return {name: array}
    return {name: array for name, array in arrays.items() if array.stored.size}
