"""Resolves the mappings of a virtual dataset, whose sources are opened like any other array.

HDF5 returns fill values for missing sources, searches the working directory, and keeps every
source open. So it never reads the values or the dataspace of a virtual dataset.
"""

import math
import os
import re
from collections import Counter
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5s, h5t

from shardmill import storage
from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats import base
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.hdf5 import selections
from shardmill.input_formats.hdf5.handle import FileHandle, OpenDataset, list_candidate_paths
from shardmill.input_formats.hdf5.selections import Product

_PREFIX_VARIABLE = "HDF5_VDS_PREFIX"
_FORMAT_SPECIFIER = re.compile("%([b%])")
_BLOCK_MARKER = "\0"
_GAP_NOTE = "read the unmapped gaps of a virtual dataset as its fill value"


class Mapping(NamedTuple):
    """The elements of `target` are those of `source` in C order, from the flat index `offset`."""

    target: Product
    file: FileInfo
    path: str
    source: list[Product]
    offset: int


class VirtualLayout:
    """The virtual `dataset` with its sources resolved. It holds no open file."""

    def __init__(self, dataset: OpenDataset, properties: Any, files: dict[str, FileInfo]) -> None:
        self.files, self.shape = files, properties.get_virtual_vspace(0).shape
        self.mappings: list[Mapping] = []
        self.references: list[base.StorageReference] = []
        self.problem: Invalid | None = None
        """Its detail follows the dataset's name."""
        self._unlimited_axes: set[int] = set()
        self._source_notes: dict[tuple[str, str], tuple[Note, ...]] = {}
        for index in range(properties.get_virtual_count()):
            self._add_series(dataset, properties, index)
        regions = [selections.get_bounding_region(mapping.target) for mapping in self.mappings]
        corners = [[(extent.start, extent.stop) for extent in region] for region in regions]
        self.bounds = np.array(corners, np.int64).reshape(len(regions), len(self.shape), 2)
        """The start and stop of each mapping's target on each axis."""
        stops = self.bounds[..., 1].max(axis=0, initial=0).tolist()
        shape = [stops[i] if i in self._unlimited_axes else n for i, n in enumerate(self.shape)]
        if self.problem:  # An empty array would have no samples to report it.
            shape = list(map(max, shape, self.shape, [1] * len(shape)))
        self.shape = tuple(shape)
        counts = Counter([] if self.problem else self._validate_gaps(properties))
        for note in (note for notes in self._source_notes.values() for note in notes):
            counts[note.text] += note.count
        self.notes = tuple(Note(text, count) for text, count in counts.items())
        self.has_gaps = _GAP_NOTE in counts

    def _validate_gaps(self, properties: Any) -> list[str]:
        """Sets `problem`, or returns the text of a note, if an element has no source."""
        targets, shape = [mapping.target for mapping in self.mappings], self.shape
        if (index := selections.find_uncovered_index(targets, shape)) is not None:
            # A fill value between the parts of each row is intentional, as between a detector's modules.
            rows = [target[:1] for target in targets]
            has_fill_value = properties.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
            if has_fill_value and selections.find_uncovered_index(rows, shape[:1]) is None:
                return [_GAP_NOTE]
            detail = f"is a virtual dataset of shape {shape} with no source for index {index}."
            self.problem = base.create_missing_data_error(detail)
        return []

    def _add_series(self, dataset: OpenDataset, properties: Any, index: int) -> None:
        """A failed mapping does not stop the others, so that all their files are recorded."""
        target_space = properties.get_virtual_vspace(index)
        if target_space.get_select_type() == h5s.SEL_NONE:
            return
        source_space = properties.get_virtual_srcspace(index)
        getters = properties.get_virtual_filename, properties.get_virtual_dsetname
        names = [_parse_name(get_name(index)) for get_name in getters]
        is_series = _BLOCK_MARKER in "".join(names)
        for block in _list_blocks(dataset.file, *names) if is_series else [None]:
            file_name, path = (name.replace(_BLOCK_MARKER, str(block)) for name in names)
            try:
                source = dataset.open_source(_find_file(dataset.file, file_name), path)
                _validate_conversion(source.dtype, dataset.dtype)
                self._add_mappings(source, source_space, target_space, block)
            except Invalid as error:
                is_absent = error.reason in (RejectionReason.MISSING_KEY, *base.NO_DATA)
                reason = RejectionReason.MISSING_DATA if is_absent else error.reason
                detail = f"is a virtual dataset over '{path}' in '{file_name}', but {error.detail}"
                self.problem = self.problem or Invalid(reason, detail)

    def _add_mappings(
        self, source: OpenDataset, source_space: Any, target_space: Any, block: int | None
    ) -> None:
        products = _list_sources(source_space, source.shape)
        source_count = sum(map(selections.count_elements, products))
        targets = self._list_targets(target_space, source_count, block)
        *offsets, target_count = accumulate(map(selections.count_elements, targets), initial=0)
        if target_count != source_count:
            detail = f"it has {source_count:,} elements, and the mapping needs {target_count:,}."
            is_short = source_count < target_count
            reason = RejectionReason.MISSING_DATA if is_short else RejectionReason.WRONG_SHAPE
            raise Invalid(reason, detail)
        for target, offset in zip(targets, offsets, strict=True):
            self.mappings.append(Mapping(target, source.file.info, source.path, products, offset))
            self._source_notes[source.file.info.path, source.path] = source.notes
        for product in products:
            self.references += source.list_references(product)

    def _list_targets(self, space: Any, source_count: int, block: int | None) -> list[Product]:
        """`shape` is still the declared one here."""
        hyperslabs = selections.get_hyperslabs(space)
        axis = next((i for i, hyperslab in enumerate(hyperslabs) if hyperslab.is_unlimited), None)
        if axis is None:
            return selections.list_products(space, self.shape)
        self._unlimited_axes.add(axis)
        if block is not None:
            start, stride, _, length = hyperslabs[axis]
            hyperslabs[axis] = selections.Hyperslab(start + block * stride, stride, 1, length)
            return [tuple(hyperslab.list_indices() for hyperslab in hyperslabs)]
        slice_size = math.prod(len(hyperslab.list_indices(1)) for hyperslab in hyperslabs)
        return selections.list_products(space, self.shape, source_count // slice_size)


_layouts: BoundedCache[tuple[FileInfo, int], VirtualLayout] = BoundedCache(256)


def load_layout(dataset: OpenDataset, properties: Any) -> VirtualLayout:
    """Every partition opens the dataset again, so its layout is cached until one of its files changes."""
    file, links, address = dataset.file.info, dataset.file.links, dataset.header_address
    layout = _layouts.get_value((file, address))
    if layout and all(links.stat_file(path) == info for path, info in layout.files.items()):
        return layout
    identity = (os.path.realpath(file.path), address)
    if identity in links.virtual_stack or len(links.virtual_stack) > base.MAX_DEPTH:
        raise Invalid(RejectionReason.TOO_DEEP, f"'{dataset.path}' is its own source.")
    try:
        layout = VirtualLayout(dataset, properties, links.virtual_stack.setdefault(identity, {}))
    finally:
        del links.virtual_stack[identity]
    _layouts.put_value((file, address), layout)
    return layout


def _list_sources(space: Any, shape: base.Shape) -> list[Product]:
    """The selection of `space` in a source dataset of `shape`."""
    if space.get_select_type() != h5s.SEL_ALL and len(space.shape) != len(shape):
        detail = f"it has the shape {shape}, and {len(space.shape)} axes are mapped."
        raise Invalid(RejectionReason.WRONG_SHAPE, detail)
    axes = zip(shape, selections.get_hyperslabs(space), strict=False)
    unlimited_count = next((axis.count_below(size) for size, axis in axes if axis.is_unlimited), 0)
    products = selections.list_products(space, shape, unlimited_count)
    for required_shape in (tuple(int(axis[-1]) + 1 for axis in product) for product in products):
        if any(map(int.__gt__, required_shape, shape)):
            detail = f"it has the shape {shape}, and the mapping needs {required_shape}."
            raise base.create_missing_data_error(detail)
    return products


def _find_file(file: FileHandle, name: str) -> FileHandle:
    if name != "." and not storage.is_on_disk(file.info.path):
        raise base.create_missing_data_error("sources in other files must be on a local disk.")
    return file if name == "." else file.find_linked_file(name, _PREFIX_VARIABLE)


def _list_blocks(file: FileHandle, file_name: str, path: str) -> list[int]:
    """The blocks of a `%b` series that exist, and the first missing one unless it is the end."""
    blocks: set[int] = set()
    templates = []
    try:
        if _BLOCK_MARKER not in file_name:
            head, marker, tail = path.strip("/").partition(_BLOCK_MARKER)
            group, _, prefix = head.rpartition("/")
            names = [entry.name for entry in _find_file(file, file_name).list_entries(group)]
            blocks = _match_blocks(prefix + marker + tail.partition("/")[0], names)
        elif storage.is_on_disk(file.info.path):
            templates = list_candidate_paths(file.info.path, file_name, _PREFIX_VARIABLE)
        for template in (template for template in templates if _BLOCK_MARKER in template):
            directory = template.partition(_BLOCK_MARKER)[0].rpartition("/")[0]
            glob = storage.escape_glob(template[len(directory) + 1 :])
            matches = storage.match_below(directory or "/", glob.replace(_BLOCK_MARKER, "[0-9]*"))
            blocks |= _match_blocks(template, [info.path for info in matches])
    except Invalid:  # Resolving block 0 reports it.
        return [0]
    first_missing = min(set(range(len(blocks) + 1)) - blocks)
    if not blocks or first_missing < len(blocks):
        return sorted({*blocks, first_missing})
    for template in templates:  # So that a longer series counts as a change.
        file.links.stat_file(template.replace(_BLOCK_MARKER, str(first_missing)))
    return sorted(blocks)


def _parse_name(name: str) -> str:
    return _FORMAT_SPECIFIER.sub(lambda match: "%" if match[1] == "%" else _BLOCK_MARKER, name)


def _match_blocks(template: str, names: list[str]) -> set[int]:
    first, *others = map(re.escape, template.split(_BLOCK_MARKER))
    pattern = re.compile(first + "(?P<block>0|[1-9][0-9]*)" + "(?P=block)".join(others))
    return {int(match["block"]) for match in map(pattern.fullmatch, names) if match}


def _validate_conversion(source: np.dtype[Any], target: np.dtype[Any]) -> None:
    is_convertible = source == target
    if source.hasobject or target.hasobject:
        is_ragged = {isinstance(h5t.check_vlen_dtype(d), np.dtype) for d in (source, target)}
        is_convertible &= len(is_ragged) == 1
    elif not is_convertible and set(target.names or ()) <= set(source.names or ()):
        is_convertible = h5t.find(h5t.py_create(source), h5t.py_create(target)) is not None
    if not is_convertible:
        detail = f"its dtype {source} cannot be converted to {target}."
        raise Invalid(RejectionReason.WRONG_DTYPE, detail)
