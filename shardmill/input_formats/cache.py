"""A cache for metadata that is costly to compute, since every partition opens its file again."""

import threading
from collections.abc import Callable


class BoundedCache[Key, Value]:
    """Evicts the oldest entries beyond `max_size`, but never the newest. Threads may share it."""

    def __init__(self, max_size: int, get_size: Callable[[Value], int] = lambda _: 1) -> None:
        self._free_size, self._get_size = max_size, get_size
        self._entries: dict[Key, Value] = {}
        self._lock = threading.Lock()

    def get_value(self, key: Key) -> Value | None:
        return self._entries.get(key)

    def put_value(self, key: Key, value: Value) -> None:
        with self._lock:
            if key in self._entries:
                self._free_size += self._get_size(self._entries.pop(key))
            self._entries[key] = value
            self._free_size -= self._get_size(value)
            while self._free_size < 0 and len(self._entries) > 1:
                self._free_size += self._get_size(self._entries.pop(next(iter(self._entries))))

    def get_or_compute(self, key: Key, compute: Callable[[], Value]) -> Value:
        if (value := self._entries.get(key)) is None:
            self.put_value(key, value := compute())
        return value
