"""The built-in reasons for rejecting a sample."""

from enum import StrEnum
from typing import Any


class RejectionReason(StrEnum):
    """The values are stored in manifests. A step or an input format may use any other string."""

    UNREADABLE_FILE = "unreadable file"
    CORRUPT_DATA = "corrupt data"
    DAMAGED_RECORD = "damaged record"
    UNSUPPORTED_DATA = "unsupported data"
    UNAVAILABLE_FILTER = "unavailable filter"
    DANGLING_LINK = "dangling link"
    MISSING_DATA = "missing data"
    MISSING_KEY = "missing key"
    EXTRA_KEY = "extra key"
    MISSING_COMPANION = "missing companion"
    MISSING_ROW = "missing row"
    MISSING_VALUES = "missing values"
    WRONG_SHAPE = "wrong shape"
    WRONG_DTYPE = "wrong dtype"
    WRONG_UNITS = "wrong units"
    WRONG_NAME = "wrong name"
    WRONG_IMAGE_MODE = "wrong image mode"
    WRONG_FRAME_COUNT = "wrong frame count"
    UNKNOWN_CLASS = "unknown class"
    NAME_CLASH = "name clash"
    UNEVEN_EDGE = "uneven edge"
    TOO_DEEP = "too deep"
    TOO_LARGE = "too large"
    SAMPLE_TOO_LARGE = "sample too large"
    CROSSES_SPLIT = "crosses a split"
    UNKNOWN_SPLIT = "unknown split"
    DUPLICATE = "duplicate"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """Pickles as `str`, because checkpoints hold plain data only."""
        return str, (self.value,)
