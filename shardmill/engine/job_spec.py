"""The engine's description of a conversion. `recipe.compiler.compile_recipe` builds it."""

import pickle
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

from shardmill.core.batch import Note
from shardmill.core.errors import UsageError, create_unpicklable_error
from shardmill.core.file_info import FileInfo
from shardmill.core.pickling import pickle_by_value
from shardmill.core.statistics import Statistics
from shardmill.core.units import parse_fraction
from shardmill.dataset.manifest import Manifest
from shardmill.engine.naming import NameTemplate
from shardmill.engine.splitters import Splitter, StratifiedSplitter
from shardmill.output_formats.base import Sink
from shardmill.sources.array_source import ArraySource
from shardmill.sources.base import Source
from shardmill.sources.layout import Layout
from shardmill.steps.base import Step
from shardmill.steps.normalization import Normalization

_MUTABLE_KEYS = frozenset(["input", "output", "root", "max_invalid", "statistics"])
"""Recipe keys that may differ when a run is resumed or appended to."""


type WindowOffsets = Mapping[str, tuple[int, ...]]
"""The offsets of the output features that are windows of one array."""


class PickledByValue:
    """Pickles users' functions by value, as Beam does for a DoFn but not for an element."""

    def __getstate__(self) -> bytes:
        return pickle_by_value(vars(self))

    def __setstate__(self, state: bytes) -> None:
        vars(self).update(pickle.loads(state))


@dataclass(frozen=True)
class InputSpec:
    """Which files to read. All paths are absolute."""

    globs: tuple[str, ...]
    split_globs: Mapping[str, tuple[str, ...]]
    """Replaces `globs` where each split has files of its own."""
    root: str | None
    order: Literal["natural", "plain"]
    limit: int | None

    @property
    def all_globs(self) -> list[str]:
        return [*self.globs, *(glob for globs in self.split_globs.values() for glob in globs)]


@dataclass(frozen=True)
class Normalizer:
    features: Mapping[str, Normalization]
    statistics: str | Callable[[], Mapping[str, Statistics]] | None
    """An earlier dataset's directory, or a loader. With None, the scan computes them."""
    window_groups: Mapping[str, WindowOffsets] = field(default_factory=dict)
    """The features that share statistics, which count each row once. The key is one of them."""


@dataclass(frozen=True)
class ShardingPolicy:
    """At most one of the three sizes is set."""

    name_template: NameTemplate
    records_per_shard: int | None
    num_shards: int | None
    shard_size: int | None
    shuffle_seed: int | None


@dataclass(frozen=True)
class RunOptions:
    pipeline: str
    output: str | None
    overwrite: bool
    append: bool
    fixed_shapes: bool
    max_invalid: str
    """A count, or a percentage such as `1%`."""
    never_skip: bool
    review: Callable[[Mapping[str, int]], Iterable[Note]] | None
    """Gets the sample count of each split before any is written, and may raise."""
    side_files: Callable[[Mapping[str, Statistics]], Mapping[str, bytes]] | None

    def get_max_invalid_count(self, found_count: int) -> int:
        amount = parse_fraction(self.max_invalid)
        return int(amount * found_count if self.max_invalid.endswith("%") else amount)


@dataclass(frozen=True)
class JobSpec(PickledByValue):
    inputs: InputSpec
    source: Source
    """As the recipe gives it. `Run.source` has the layout inferred from the files."""
    steps: Sequence[Step]
    splitter: Splitter
    normalizer: Normalizer
    sharding_policy: ShardingPolicy
    sink: Sink
    run_options: RunOptions
    description: dict[str, Any]
    """The recipe as the manifest records it."""
    deduplicate: tuple[str, ...]
    """The output features in which two samples must be equal to be duplicates."""

    @property
    def join_table(self) -> FileInfo | None:
        return self.source.join_table if isinstance(self.source, ArraySource) else None

    @property
    def needs_all_samples(self) -> bool:
        """Whether the split or the rejection of a sample depends on the values of others."""
        return bool(self.deduplicate) or isinstance(self.splitter, StratifiedSplitter)

    @property
    def needs_survey(self) -> bool:
        return self.needs_all_samples or self.join_table is not None

    @property
    def output(self) -> str:
        if self.run_options.output is None:
            raise UsageError("Missing required option --output (recipe key 'output').")
        return self.run_options.output

    @property
    def settings(self) -> dict[str, Any]:
        """What must be equal for two runs to give the same records from the same files."""
        settings = {k: v for k, v in self.description.items() if k not in _MUTABLE_KEYS}
        if "join" in settings:  # The table is an input, and may move.
            settings["join"] = settings["join"] | {"table": None}
        return settings | {"split_inputs": list(self.inputs.split_globs)}

    def list_changed_settings(self, manifest: Manifest) -> list[str]:
        """The recipe keys that differ from those of `manifest`, which also has inferred ones."""
        inferred = {
            *Layout.model_fields,
            "left_out",
            "joined_features",
            "has_text_inputs",
            *self.sink.manifest_fields.get("recipe", {}),
        }
        keys = self.settings.keys() | (manifest.recipe.keys() - inferred)
        keys -= {*_MUTABLE_KEYS, "split_inputs", "source"}
        return sorted(key for key in keys if self.description.get(key) != manifest.recipe.get(key))

    def replace_options(self, **changes: Any) -> Self:
        return replace(self, run_options=replace(self.run_options, **changes))

    def validate_inputs(self) -> Self:
        if not self.inputs.all_globs:
            raise UsageError("Missing required option --input (recipe key 'input').")
        return self

    def validate_picklable(self) -> None:
        """Raises for a step or a reader that cannot be sent to a worker."""
        reader = getattr(self.source, "reader", None)
        for code in (*self.steps, reader):
            try:
                pickle_by_value(code)
            except Exception as error:
                name = getattr(code, "name", type(code).__name__)
                subject = f"The {'reader' if code is reader else 'step'} {name}"
                raise create_unpicklable_error(subject, error) from None
