"""Runs a function on each element in parallel, on any runner, and updates the runner's counters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait
from typing import Any, Concatenate

import apache_beam as beam
from apache_beam.pvalue import TaggedOutput
from apache_beam.transforms.window import GlobalWindows

from shardmill.core.task_context import DEFAULT_CONTEXT, TaskContext
from shardmill.runners.executors import LocalExecutor, ProcessExecutor
from shardmill.runners.tasks import Tagged


def define_transform[**P](expand: Callable[Concatenate[Any, P], Any]) -> Callable[P, Any]:
    """Like `beam.ptransform_fn`, but Beam derives no type hints and no label from the arguments."""

    def create_transform(*args: P.args, **kwargs: P.kwargs) -> beam.PTransform:
        transform = beam.ptransform_fn(lambda inputs: expand(inputs, *args, **kwargs))()
        transform.label = expand.__name__
        return transform

    return create_transform


def get_executor(pipeline: beam.Pipeline) -> LocalExecutor | None:
    """None unless shardmill's local runner runs `pipeline`."""
    return getattr(pipeline, "executor", None)


def get_context(executor: LocalExecutor | None) -> TaskContext:
    return executor.context if executor else DEFAULT_CONTEXT


@define_transform
def ParallelMap(
    elements: beam.PCollection,
    function: Callable[..., Iterable[Any]],
    *side_inputs: Any,
    tags: Sequence[str] = (),
    reshuffle: bool = True,
) -> Any:
    """Like `FlatMap` of `function(element, context, *side_inputs)`, in the global window.

    The local runner calls `function` on its executor. Any other gets a reshuffle and a map, or only
    the map if `reshuffle` is false. With `tags`, there are several outputs; the first is the main one,
    and the others get the `Tagged` elements.
    """
    executor = get_executor(elements.pipeline)
    if reshuffle and not executor:
        elements |= ReshuffleTasks()
    fn_type = _SubmitFn if isinstance(executor, ProcessExecutor) else _CallFn
    mapper = beam.ParDo(fn_type(function, executor), *side_inputs)
    return elements | "Map" >> (mapper.with_outputs(*tags[1:], main=tags[0]) if tags else mapper)


class _CallFn(beam.DoFn):
    def __init__(self, function: Callable[..., Iterable[Any]], executor: Any) -> None:
        self._function, self._executor = function, executor

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        return map(
            _convert_output, self._function(element, get_context(self._executor), *side_inputs)
        )

    def __dir__(self) -> list[str]:
        """Beam inspects the signature of every listed method, eight times for each DoFn."""
        return ["process", "start_bundle", "finish_bundle"]


class _SubmitFn(_CallFn):
    def start_bundle(self) -> None:
        self._submit: Callable[[Any], Future[Any]] | None = None
        self._pending: set[Future[Any]] = set()

    def process(self, element: Any, *side_inputs: Any) -> Iterator[Any]:
        if self._submit is None:
            # `AsIter` gives a lazy view of the runner's state, which a worker cannot read.
            values = [list(value) if _is_lazy(value) else value for value in side_inputs]
            self._submit = self._executor.create_element_submitter(self._function, values)
        self._pending.add(self._submit(element))
        if len(self._pending) > self._executor.max_pending:
            finished, self._pending = wait(self._pending, return_when=FIRST_COMPLETED)
            for future in finished:
                yield from map(_convert_output, future.result())

    def finish_bundle(self) -> Iterator[Any]:
        for future in as_completed(self._pending):
            for output in future.result():
                if isinstance(output, Tagged):
                    yield TaggedOutput(output.tag, GlobalWindows.windowed_value(output.value))
                else:
                    yield GlobalWindows.windowed_value(output)
        self.start_bundle()


def _convert_output(output: Any) -> Any:
    return TaggedOutput(output.tag, output.value) if isinstance(output, Tagged) else output


def _is_lazy(side_input: Any) -> bool:
    return isinstance(side_input, Iterable) and not hasattr(side_input, "__len__")


@define_transform
def GroupByOrder(elements: beam.PCollection) -> beam.PCollection:
    """From elements that have an `order` or a `number` to an iterable for each value of it."""
    keyed = elements | "AddKey" >> beam.Map(_add_key).with_output_types(tuple[str, Any])
    return keyed | beam.GroupByKey() | "DropKey" >> beam.Values()


def _add_key(element: Any) -> tuple[str, Any]:
    return repr(getattr(element, "order", None) or element.number), element


@define_transform
def ReshuffleTasks(elements: beam.PCollection) -> beam.PCollection:
    """Keeps a runner from fusing a fan-out with what follows, and doing all of it on one worker."""
    # Flink assigns these to its slots in turn. Grouping by a key's hash can leave slots idle.
    return elements | beam.Reshuffle()
