"""Implements `concat`: finds the files that windows extend into, and checks that they continue."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from shardmill.core.batch import InputFile
from shardmill.core.errors import Invalid, UsageError
from shardmill.core.features import Array
from shardmill.input_formats.time_units import is_time_point
from shardmill.sources.base import Partition
from shardmill.sources.layout import Layout, Origin
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.sample_arrays import SampleArrays
from shardmill.sources.value_types import get_value_type
from shardmill.sources.windows import Segment

_STEP_TOLERANCE = 0.15
"""Accepts calendar months, but no missing or repeated step."""

_REMEDY = "Add the missing files, correct their names or 'order', or remove 'concat'."


def _get_margin(layout: Layout) -> int:
    """The adjacent rows that a file needs: those of all windows that overlap its own."""
    return 2 * len(layout.window_span)


def link_adjacent_files(layout: Layout, files: Sequence[InputFile]) -> list[InputFile]:
    """Sets `preceding` and `following` to enough files, even if each has one row."""
    margin = _get_margin(layout)
    return [
        file._replace(
            preceding=tuple(reversed(files[max(index - margin, 0) : index])),
            following=tuple(files[index + 1 : index + 1 + margin]),
        )
        for index, file in enumerate(files)
    ]


def find_time_coordinate(layout: Layout, files: Sequence[InputFile]) -> Origin | None:
    """Returns the 1-D array named `time`, or else the first one with a unit of time."""
    for file in files:
        with contextlib.suppress(Invalid), OpenedInput(layout, file) as opened:
            for name in sorted(opened.list_names(""), key=lambda name: name != "time"):
                node = opened.get_node(name)
                is_vector = node and len(node.shape) == 1 and node.dtype.kind in "iufM"
                if (
                    node
                    and is_vector
                    and (name == "time" or is_time_point(get_value_type(node).units))
                ):
                    return Origin(path=name)
            return None
    return None


def list_segments(
    layout: Layout, own: Partition, list_rows: Callable[[InputFile], Iterable[Partition]]
) -> list[Segment]:
    """Returns `own` and the adjacent rows. A file that is invalid or empty ends the series."""

    def iterate_partitions(files: Sequence[InputFile]) -> Iterator[Partition]:
        row_count = 0
        for file in files:
            try:
                partitions = list(list_rows(file)) if row_count < _get_margin(layout) else []
            except Invalid:
                return
            if not partitions:
                return
            _validate_fields(own, partitions[0])
            row_count += len(partitions[0])
            yield partitions[0]

    file = own.locations[0].file
    preceding = list(iterate_partitions(file.preceding))[::-1]
    if preceding and layout.time_coordinate:
        _validate_times(layout, layout.time_coordinate, preceding[-2:], own)
    segments, start = [], -sum(map(len, preceding))
    for partition in (*preceding, own, *iterate_partitions(file.following)):
        segments.append(Segment(start, partition))
        start += len(partition)
    return segments


def _validate_fields(own: Partition, other: Partition) -> None:
    for name, field in own.fields.items():
        if field != other.fields[name]:
            raise UsageError(
                f"concat: a row of '{name}' is {field} in {_get_key(own)}, but {other.fields[name]} "
                f"in {_get_key(other)}. Convert the files separately, or remove 'concat'."
            )


def _validate_times(
    layout: Layout, origin: Origin, preceding: Sequence[Partition], own: Partition
) -> None:
    """Compares the step from `preceding` to `own` with the steps on both sides of it."""

    def read_times(partition: Partition) -> Array:
        try:
            with OpenedInput(layout, partition.locations[0].file) as opened:
                return SampleArrays(opened, "", {"time": origin}).read_sample("time").ravel()
        except Invalid as error:
            raise UsageError(
                f"concat: cannot read the time coordinate of {_get_key(partition)}: {error.detail} "
                "Set 'time_coordinate' to another array, or remove 'concat'."
            ) from None

    before = np.concatenate([read_times(partition)[-2:] for partition in preceding])[-2:].tolist()
    after = read_times(own)[:2].tolist()
    step = after[0] - before[-1]
    for expected in [pair[1] - pair[0] for pair in (before, after) if len(pair) == 2] or [
        abs(step)
    ]:
        if not abs(step - expected) < _STEP_TOLERANCE * abs(expected):
            units = f" ({origin.units})" if origin.units else ""
            raise UsageError(
                f"concat: {_get_key(own)} does not continue {_get_key(preceding[-1])}: "
                f"'{origin.path}' goes from {before[-1]} to {after[0]}{units}, "
                f"but the adjacent step is {expected}. {_REMEDY}"
            )


def _get_key(partition: Partition) -> str:
    return partition.locations[0].file.key
