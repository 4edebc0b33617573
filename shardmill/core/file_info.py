"""The identity and version of a file."""

from typing import NamedTuple


class FileInfo(NamedTuple):
    path: str
    size: int
    """Negative if the file does not exist."""
    modified: int = 0
    """Changes when the file does. Only equality has a meaning."""

    @property
    def exists(self) -> bool:
        return self.size >= 0
