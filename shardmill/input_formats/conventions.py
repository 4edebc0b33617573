"""The names of the groups and attributes that netCDF, MATLAB and PyTables reserve."""

from shardmill.input_formats import cf

_MATLAB_ATTRIBUTES = {"MATLAB_class", "MATLAB_empty", "MATLAB_object_decode"}

DECODED_ATTRIBUTES = frozenset({*cf.ATTRIBUTES, *_MATLAB_ATTRIBUTES, "NAME", "PSEUDOATOM"})
"""The attributes that change how a dataset is read."""

DESCRIPTIONS = ("units", "unit", "long_name", "description", "target", "local_name", "decimals")
"""Attributes that describe a column, where others may be the labels of a sample."""

_PYTABLES_PREFIXES = ("FIELD_", "NROWS", "PYTABLES_")
_INTERNAL_PREFIXES = ("_", "MATLAB_", "DIMENSION_", "REFERENCE_LIST", *_PYTABLES_PREFIXES)
_PYTABLES_ATTRIBUTES = ("CLASS", "VERSION", "TITLE", "FLAVOR")


def is_internal(name: str) -> bool:
    """Whether a group is a PyTables index, or the store behind MATLAB's references."""
    return name.startswith(("_i_", "_p_")) or name in ("#refs#", "#subsystem#")


def is_internal_attribute(attribute: str) -> bool:
    return attribute.startswith(_INTERNAL_PREFIXES) or attribute in _PYTABLES_ATTRIBUTES
