"""Presents the sparse matrices of AnnData, 10x and MATLAB in any tree as dense arrays."""

import posixpath
from collections.abc import Collection

import numpy as np

from shardmill.core.errors import Invalid
from shardmill.core.features import Array
from shardmill.core.file_info import FileInfo
from shardmill.core.rejection_reason import RejectionReason
from shardmill.input_formats.base import (
    ArrayTree,
    Entry,
    LazyArray,
    create_corruption_error,
    get_full_region,
)
from shardmill.input_formats.cf import get_text
from shardmill.input_formats.sparse import CompressedRows

_COMPONENTS = ("indptr", "indices", "data")
_TENX_COMPONENTS = frozenset([*_COMPONENTS, "shape"])
_TENX_MATRIX = "X"
_SHAPE_ATTRIBUTES = {"encoding-type": "shape", "h5sparse_format": "h5sparse_shape"}
"""AnnData's attribute for the format, since and before version 0.7, and that for the shape."""


class SparseTree:
    """An `ArrayTree` over `tree`. The components of a matrix remain readable by their paths.

    An AnnData or MATLAB group becomes the matrix. A 10x group also holds barcodes and genes, so it
    gets the entry `X` in place of the components.
    """

    def __init__(self, tree: ArrayTree, info: FileInfo) -> None:
        self._tree, self._info = tree, info
        self.close, self.get_linked_files = tree.close, tree.get_linked_files
        self.create_address_lookup, self.read_attribute = (
            tree.create_address_lookup,
            tree.read_attribute,
        )

    def list_entries(self, path: str) -> list[Entry]:
        if self._is_tenx_matrix(path):
            return []
        entries = self._tree.list_entries(path)
        if not _is_tenx_group(entries):
            return entries
        return [Entry(_TENX_MATRIX), *(e for e in entries if e.name not in _TENX_COMPONENTS)]

    def list_attribute_names(self, path: str) -> list[str]:
        return [] if self._is_tenx_matrix(path) else self._tree.list_attribute_names(path)

    def get_node(self, path: str) -> LazyArray | None:
        if self._is_tenx_matrix(path):
            group = posixpath.dirname(path)
            shape = self._get_component(group, "shape")
            sizes = shape.read_region(get_full_region(shape.shape))
            return self._describe_matrix(group, sizes.ravel()[::-1])
        if (node := self._tree.get_node(path)) or not path:
            return node
        names = self._tree.list_attribute_names(path)
        if "MATLAB_sparse" in names:
            return self._describe_matlab_matrix(path)
        for name in _SHAPE_ATTRIBUTES.keys() & names:
            encoding = self._read_text(path, name).removesuffix("_matrix")
            if encoding in ("csr", "csc"):
                sizes = self.read_attribute(path, _SHAPE_ATTRIBUTES[name]).ravel()
                if encoding == "csr":
                    return self._describe_matrix(path, sizes)
                return self._describe_matrix(path, sizes[::-1]).reverse_axes()
        return None

    def _is_tenx_matrix(self, path: str) -> bool:
        group, _, name = path.rpartition("/")
        if name != _TENX_MATRIX:
            return False
        try:
            self._tree.get_node(posixpath.join(group, "barcodes"))
        except Invalid:
            return False
        return _is_tenx_group(self._tree.list_entries(group))

    def _read_text(self, path: str, name: str) -> str:
        return get_text({name: self.read_attribute(path, name)}, name)

    def _get_component(self, group: str, name: str) -> LazyArray:
        try:
            if array := self._tree.get_node(posixpath.join(group, name)):
                return array
        except Invalid as error:
            if error.reason != RejectionReason.MISSING_KEY:
                raise
        raise create_corruption_error(f"the sparse matrix '{group}' has no array '{name}'.")

    def _describe_matrix(self, group: str, sizes: Array, *components: LazyArray) -> LazyArray:
        if sizes.shape != (2,) or sizes.dtype.kind not in "iu" or sizes.min() < 0:
            detail = f"the sparse matrix '{group}' has the shape {sizes.tolist()}."
            raise create_corruption_error(detail)
        components = components or tuple(self._get_component(group, n) for n in _COMPONENTS)
        matrix = CompressedRows(group, (int(sizes[0]), int(sizes[1])), *components)
        return matrix.describe_dense((self._info, group))

    def _describe_matlab_matrix(self, path: str) -> LazyArray:
        offsets = self._get_component(path, "jc")
        if len(self._tree.list_entries(path)) > 1:
            indices, values = self._get_component(path, "ir"), self._get_component(path, "data")
        else:  # All values are zero.
            indices, values = (LazyArray.from_values(np.empty(0, t)) for t in (int, float))
        if self._read_text(path, "MATLAB_class") == "logical":
            values = values.map_values(np.dtype(bool), lambda values: values != 0)
        elif values.dtype.names == ("real", "imag"):
            values = values.map_values(np.dtype(complex), lambda z: z["real"] + 1j * z["imag"])
        row_count = self.read_attribute(path, "MATLAB_sparse").ravel().astype(np.int64)
        sizes = np.append(offsets.size - 1, row_count)
        return self._describe_matrix(path, sizes, offsets, indices, values).reverse_axes()


def _is_tenx_group(entries: Collection[Entry]) -> bool:
    if not len(_TENX_COMPONENTS) < len(entries) < 16:  # Large groups are not scanned.
        return False
    names = {entry.name for entry in entries}
    return names > _TENX_COMPONENTS and "barcodes" in names and _TENX_MATRIX not in names
