"""Steps change the values in a batch, or reject samples with a reason."""

from shardmill.steps.array_ops import Cast, Clip, Drop, Rename, Reshape, Slice, Transpose
from shardmill.steps.base import FeatureStep, SampleRejectedError, Step
from shardmill.steps.images import DecodeImage, Resize
from shardmill.steps.notation import STEPS
from shardmill.steps.user_functions import Filter, FlatMap, Map, MapBatch
from shardmill.steps.validators import (
    ExpectDtype,
    ExpectFinite,
    ExpectShape,
    Finite,
    InRange,
    MinNonzero,
)

__all__ = [
    "STEPS",
    "Cast",
    "Clip",
    "DecodeImage",
    "Drop",
    "ExpectDtype",
    "ExpectFinite",
    "ExpectShape",
    "FeatureStep",
    "Filter",
    "Finite",
    "FlatMap",
    "InRange",
    "Map",
    "MapBatch",
    "MinNonzero",
    "Rename",
    "Reshape",
    "Resize",
    "SampleRejectedError",
    "Slice",
    "Step",
    "Transpose",
]
