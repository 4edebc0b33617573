"""Opens HDF5 files and their objects, resolves links, and limits how many files are open."""

import functools
import os
import posixpath
import weakref
from collections import OrderedDict
from typing import Any, NamedTuple, Protocol

import h5py
import numpy as np
from h5py import h5a, h5d, h5f, h5g, h5l, h5o, h5p, h5r, h5t

from shardmill import storage
from shardmill.core.batch import Note
from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import MAX_DEPTH, Entry, Region, Shape, create_missing_key_error
from shardmill.input_formats.cache import BoundedCache
from shardmill.input_formats.hdf5 import objects
from shardmill.input_formats.hdf5.errors import ErrorTranslator, validate_single_file
from shardmill.input_formats.hdf5.objects import decode_name, encode_name, has_several_names
from shardmill.input_formats.trees import InputHandle
from shardmill.storage.ranges import PageCache, get_page_cache

MAX_OPEN_FILES = 32
"""For each input file. An open linked file takes up to three descriptors."""

_LINK_PREFIX_VARIABLE = "HDF5_EXT_PREFIX"
_MAX_CACHED_OBJECTS = 16
_MIN_CACHED_ENTRY_COUNT = 1000

_paths_by_file: BoundedCache[FileInfo, dict[int, str]] = BoundedCache(4)


class Hdf5Object(NamedTuple):
    """An open group or dataset."""

    file: "FileHandle"
    id: Any
    path: str
    """In `file`, without soft or external links."""
    is_aliased: bool
    """Whether it was reached through a link, or it or a group above it has several hard links."""


class OpenDataset(Protocol):
    """The part of `arrays.Dataset` that its file, its decoders and virtual datasets use."""

    file: "FileHandle"
    name: str
    path: str
    shape: Shape
    dtype: np.dtype[Any]
    notes: tuple[Note, ...]
    chunk_shape: Shape
    chunk_grid: Shape
    filters: list[int]

    @property
    def id(self) -> Any: ...
    @property
    def header_address(self) -> int: ...
    def open_source(self, file: "FileHandle", path: str) -> "OpenDataset": ...
    def get_chunk_region(self, chunk_index: int) -> Region: ...
    def read_elements(self, region: Region) -> Array: ...
    def read_fill_value(self) -> Array: ...
    def list_references(self, selection: Any) -> list[Any]: ...
    def release_handles(self) -> None: ...


def list_base_directories(parent_path: str) -> list[str]:
    """The directory of `parent_path`, then that of its target if it is a symbolic link."""
    directories = [posixpath.dirname(parent_path)]
    if storage.is_on_disk(parent_path) and os.path.islink(parent_path):
        directories.append(os.path.dirname(os.path.realpath(parent_path)))
    return directories


def list_candidate_paths(parent_path: str, name: str, prefix_variable: str) -> list[str]:
    """The paths that HDF5 tries for the file `name`, in order, without the working directory."""
    if storage.is_remote(name):  # A file must not redirect reads to another store.
        return []
    directories, paths = list_base_directories(parent_path), []
    if storage.is_on_disk(parent_path):
        prefixes = os.environ.get(prefix_variable, "").replace("${ORIGIN}", directories[0])
        directories[:0] = filter(os.path.isabs, prefixes.split(os.pathsep))
        paths = [name] if posixpath.isabs(name) else []
    # Only an absolute name falls back to its last component.
    relative_name = posixpath.basename(name) if posixpath.isabs(name) else name
    paths += [storage.join_path(directory, relative_name) for directory in directories]
    archive = storage.find_archive(parent_path)
    return [path for path in paths if not archive or path.startswith(f"{archive}/")]


class LinkedFiles:
    """The files that one input file refers to, at any depth."""

    def __init__(self) -> None:
        self._files: dict[str, FileHandle] = {}
        self._open_files: OrderedDict[FileHandle, None] = OrderedDict()
        self.failures: list[Exception] = []
        self.accessed_files: dict[str, FileInfo] = {}
        self.virtual_stack: dict[tuple[str, int], dict[str, FileInfo]] = {}
        """The files accessed by each virtual dataset being resolved, by its path and address."""

    def stat_file(self, path: str) -> FileInfo:
        if path not in self.accessed_files:
            self.accessed_files[path] = storage.stat_file(path)
        for recorder in self.virtual_stack.values():
            recorder[path] = self.accessed_files[path]
        return self.accessed_files[path]

    def get_file(self, info: FileInfo) -> "FileHandle":
        if info.path not in self._files:
            self._files[info.path] = FileHandle(InputHandle(info), self)
        return self._files[info.path]

    def mark_used(self, file: "FileHandle") -> None:
        """Releases the least recently used file if `file` exceeds `MAX_OPEN_FILES`."""
        self._open_files.pop(file, None)
        self._open_files[file] = None
        if len(self._open_files) > MAX_OPEN_FILES:
            self._open_files.popitem(last=False)[0].release_handles()

    def close(self) -> None:
        while self._open_files:
            self._open_files.popitem()[0].release_handles()
        self._files.clear()


@functools.cache
def _get_local_access_properties() -> Any:
    properties = h5p.create(h5p.FILE_ACCESS)
    # A lock would fail on many network disks, and be inherited by a forked process.
    properties.set_file_locking(False, True)
    return properties


class FileHandle:
    """An HDF5 file. It follows links itself, so that they work on any store and appear in errors."""

    def __init__(self, handle: InputHandle, links: LinkedFiles | None = None) -> None:
        """A file that belongs to `links` opens on first use, and again after `release_handles`."""
        self.handle, self.info, self.cleanup = handle, handle.info, handle.cleanup
        self.links, self._is_linked = links or LinkedFiles(), links is not None
        self.translate_errors = ErrorTranslator(self.links.failures)
        self.datasets: weakref.WeakSet[OpenDataset] = weakref.WeakSet()
        self.dimension_lengths: dict[int, int] = {}
        """Of netCDF's unlimited dimensions, by the header address of their scales."""
        self._objects: dict[str, Hdf5Object] = {}
        self._evicted_ids: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Objects that something else, such as a traceback, keeps open."""
        self._listing: tuple[str, list[Entry]] | None = None
        self._references: tuple[Any, Array] | None = None
        self._id: Any = None
        self._unshared_id: Any = None
        if links is None:
            self.ensure_open()

    @property
    def id(self) -> Any:
        self.ensure_open()
        return self._id

    @functools.cached_property
    def is_netcdf(self) -> bool:
        """False also for files from before netCDF 4.4.1, which are detected by their variables."""
        return bool(h5a.exists(self.id, b"_NCProperties"))

    def ensure_open(self) -> None:
        if self._is_linked:
            self.links.mark_used(self)
        if self._id is None:
            subject = f"the linked file '{self.info.path}'" if self._is_linked else "the HDF5 file"
            with self.translate_errors(subject, RejectionReason.UNREADABLE_FILE):
                self._id = self._open_file()
            try:  # In an object store, HDF5 has fetched the superblock by now.
                validate_single_file(self.handle.content)
            except Invalid:
                self.release_handles()
                raise

    def _open_file(self) -> Any:
        path = self.info.path
        if not storage.is_on_disk(path):
            return self._open_stream(get_page_cache(self.info))
        try:
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY, _get_local_access_properties())
        except OSError as error:
            if "locking" not in str(error):
                raise
            # The caller has the file open, and HDF5 then requires equal access properties.
            return h5f.open(os.fsencode(path), h5f.ACC_RDONLY)

    def _open_stream(self, pages: PageCache | None = None) -> Any:
        stream = storage.Stream(self.handle.content.read_at, self.info.size, pages)
        wrapper = self.translate_errors.wrap_stream(stream)
        return self.cleanup.enter_context(h5py.File(wrapper, "r")).id

    def open_unshared_dataset(self, path: str) -> Any:
        """The dataset at `path`, through a file handle that shares no state with other threads.

        HDF5 keeps one copy of a dataset's type for all handles of a file. A variable-length field
        of a compound type points to the first of them, and reading crashes once that is closed.
        """
        if self._unshared_id is None:
            self._unshared_id = self._open_stream()
        return h5d.open(self._unshared_id, encode_name(path))

    def close(self) -> None:
        self.links.close()
        for object_id in *(item.id for item in self._objects.values()), *self._evicted_ids.values():
            object_id.close()
        self.release_handles()

    def release_handles(self) -> None:
        # The file closes with its last object. Its own `close` would visit every open object.
        for dataset in self.datasets:
            dataset.release_handles()
        self._objects.clear()
        self._id = self._references = self._listing = self._unshared_id = None
        self.handle.close()

    def list_entries(self, path: str) -> list[Entry]:
        if self._listing and self._listing[0] == path:
            return self._listing[1]
        with self.translate_errors(f"the group '{path or '/'}'"):
            owner, group, _, _ = self.locate_object(path)
            links = {} if isinstance(group, h5d.DatasetID) else objects.list_links(group)
            entries = [Entry(str(i)) for i, item in enumerate(self._read_references(group)) if item]
            for name, (link_type, address) in links.items():
                target = None
                if link_type == h5l.TYPE_SOFT:
                    target = resolve_link_path(path, decode_name(group.links.get_val(name)))
                identity = (owner.info.path, address) if link_type == h5l.TYPE_HARD else None
                entries.append(Entry(decode_name(name), target, identity))
        if len(entries) > _MIN_CACHED_ENTRY_COUNT:
            self._listing = path, entries
        return entries

    def locate_object(self, path: str, link_depth: int = 0) -> Hdf5Object:
        """The open object at `path`, and the file that stores it."""
        if hdf5_object := self._objects.pop(path, None):
            self._objects[path] = hdf5_object
            return hdf5_object
        if link_depth > MAX_DEPTH or path.count("/") >= MAX_DEPTH:
            detail = f"'{path}' is behind more than {MAX_DEPTH} groups or links."
            raise Invalid(RejectionReason.TOO_DEEP, detail)
        if path:
            hdf5_object = self._follow_link(path, link_depth)
        else:
            root = h5g.open(self.id, b"/")
            hdf5_object = Hdf5Object(self, root, "", has_several_names(root))
        if hdf5_object.file is self:  # An object of another file would keep that file open.
            self._objects[path] = hdf5_object
            if len(self._objects) > _MAX_CACHED_OBJECTS:
                evicted = self._objects.pop(next(iter(self._objects)))
                self._evicted_ids[id(evicted.id)] = evicted.id
        return hdf5_object

    def _follow_link(self, path: str, link_depth: int) -> Hdf5Object:
        group_path, _, name = path.rpartition("/")
        owner, parent, parent_path, is_aliased = self.locate_object(group_path, link_depth)
        own_path = f"{parent_path}/{name}" if parent_path else name
        encoded_name = encode_name(name)
        if not isinstance(parent, h5g.GroupID):
            references = self._read_references(parent)
            if not name.isdecimal() or int(name) >= len(references) or not references[int(name)]:
                raise create_missing_key_error(path)
            child = h5r.dereference(references[int(name)], parent)
            root = owner.locate_object("").id
            if root.links.exists(b"#refs#"):  # MATLAB's group of targets is never read by name.
                return Hdf5Object(owner, child, own_path, is_aliased)
            # HDF5 would search the whole file for each object, so all paths are listed once.
            paths = _paths_by_file.get_or_compute(owner.info, lambda: objects.list_paths(root))
            own_path = paths.get(objects.get_header_address(child), own_path)
            return Hdf5Object(owner, child, own_path, True)
        links = parent.links
        try:
            link_type = links.get_info(encoded_name).type
        except (KeyError, RuntimeError, ValueError):
            if name and links.exists(encoded_name):
                raise
            raise create_missing_key_error(path) from None
        if link_type == h5l.TYPE_HARD:
            child = h5o.open(parent, encoded_name)
            return Hdf5Object(owner, child, own_path, is_aliased or has_several_names(child))
        value = links.get_val(encoded_name)
        file, target = (b"", value) if link_type == h5l.TYPE_SOFT else value
        try:
            if file:
                owner = owner.find_linked_file(os.fsdecode(file), _LINK_PREFIX_VARIABLE)
                parent_path = ""
            target_path = resolve_link_path(parent_path, decode_name(target))
            return owner.locate_object(target_path, link_depth + 1)._replace(is_aliased=True)
        except Invalid as error:
            if error.reason != RejectionReason.MISSING_KEY:
                raise
            file_clause = f" in the file '{decode_name(file)}'" if file else ""
            detail = f"is a link to '{decode_name(target)}'{file_clause}, which does not exist."
            raise Invalid(RejectionReason.DANGLING_LINK, f"'{path}' {detail}") from None

    def find_linked_file(self, name: str, prefix_variable: str) -> "FileHandle":
        """Resolves the file `name`. `prefix_variable` names HDF5's search path for it."""
        paths = list_candidate_paths(self.info.path, name, prefix_variable)
        for info in map(self.links.stat_file, paths):
            if info.exists:
                return self.links.get_file(info)
        raise create_missing_key_error(name)

    def _read_references(self, object_id: Any) -> Array:
        """A dataset of object references, such as a MATLAB cell array, acts as a numbered group."""
        if not isinstance(object_id, h5d.DatasetID) or object_id.get_type() != h5t.STD_REF_OBJ:
            return np.empty(0, object)
        if self._references is None or self._references[0] is not object_id:
            self._references = object_id, np.asarray(h5py.Dataset(object_id)[()], object).ravel()
        return self._references[1]


def resolve_link_path(group: str, target: str) -> str:
    return posixpath.normpath(posixpath.join("/", group, target)).strip("/")
