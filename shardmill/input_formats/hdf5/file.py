"""The `ArrayTree` of an HDF5 file."""

import contextlib
from collections.abc import Sequence

from h5py import h5a, h5d, h5g, h5t

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.core.tuning import TUNING
from shardmill.input_formats.base import AddressLookup, LazyArray, create_unsupported_error
from shardmill.input_formats.hdf5.arrays import Dataset
from shardmill.input_formats.hdf5.conventions import apply_conventions
from shardmill.input_formats.hdf5.group_cache import TemplateGroup
from shardmill.input_formats.hdf5.handle import FileHandle
from shardmill.input_formats.hdf5.objects import encode_name, list_attribute_names, read_attribute
from shardmill.input_formats.sparse_tree import SparseTree
from shardmill.input_formats.trees import InputHandle


class Hdf5File(FileHandle):
    def get_node(self, path: str) -> LazyArray | None:
        with self.translate_errors(f"'{path}'"):
            owner, object_id, _, _ = hdf5_object = self.locate_object(path)
            if isinstance(object_id, h5g.GroupID):
                return None
            if not isinstance(object_id, h5d.DatasetID):
                raise create_unsupported_error(f"'{path}' is a named type, and holds no values.")
            if object_id.get_type().equal(h5t.STD_REF_OBJ):
                return None
            array = Dataset(hdf5_object, path).describe_array()
            if owner is not self:
                array.address = None
            return apply_conventions(array, path, object_id, owner, self.handle.decode is not False)

    def create_address_lookup(self, path: str, arrays: Sequence[str]) -> AddressLookup | None:
        with contextlib.suppress(Invalid), self.translate_errors(path):  # `get_node` reports it.
            group = self.locate_object(path).id
            is_aliased = any(self.locate_object(f"{path}/{name}").is_aliased for name in arrays)
            if TUNING.cache_group_layouts and isinstance(group, h5g.GroupID) and not is_aliased:
                return TemplateGroup(self, group, arrays).find_addresses
        return None

    def get_linked_files(self) -> list[FileInfo]:
        return [info for path, info in self.links.accessed_files.items() if path != self.info.path]

    def list_attribute_names(self, path: str) -> list[str]:
        with self.translate_errors(f"the attributes of '{path or '/'}'"):
            return list_attribute_names(self.locate_object(path).id)

    def read_attribute(self, path: str, name: str) -> Array:
        with self.translate_errors(f"the attribute '{name}'"):
            object_id = self.locate_object(path).id
            if not h5a.exists(object_id, encode_name(name)):
                detail = f"there is no attribute '{name}' on '{path or '/'}'."
                raise Invalid(RejectionReason.MISSING_KEY, detail)
            return read_attribute(object_id, name)


def open_hdf5(handle: InputHandle) -> SparseTree:
    return SparseTree(Hdf5File(handle), handle.info)
