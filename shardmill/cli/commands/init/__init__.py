"""`shardmill init GLOB`: prints a working recipe for some files."""

import contextlib
import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

import yaml

from shardmill import storage
from shardmill.cli.commands.init.search import Proposal, get_origins, search_recipe
from shardmill.cli.commands.tree_text import escape_control_characters
from shardmill.core.batch import InputFile
from shardmill.core.errors import ShardmillError
from shardmill.core.features import STRING, Field
from shardmill.core.units import format_count
from shardmill.engine.job_spec import JobSpec
from shardmill.engine.match.files import match_files
from shardmill.engine.match.partitioning import find_first_partition
from shardmill.engine.naming import TRAIN
from shardmill.input_formats import conventions
from shardmill.input_formats.registry import load_formats
from shardmill.launcher.arguments import Parser
from shardmill.recipe.compiler import compile_recipe
from shardmill.recipe.loading import apply_flags
from shardmill.recipe.model import Recipe
from shardmill.sources.layout import Origin, Sample
from shardmill.sources.opened_input import OpenedInput
from shardmill.sources.tfrecords.examples import ExampleSource

_MAX_NOTES = 12
_COMMENT_WIDTH = 98
_LAYOUT_KEYS = ("sample", "within", "tile", "edge")


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill init", description="Prints a commented recipe for some files.")
    add = parser.add_argument
    add("glob", nargs="+", help="the input files; quote it to keep it short")
    sample_help = "what one sample is, if not the likeliest"
    add("--sample", type=str.lower, choices=get_args(Sample), help=sample_help)
    add("--within", metavar="GLOB", help="the groups to take samples from")
    add("--tile", metavar="N,N", help="the size of a tile")
    add("--edge", metavar="drop|pad|keep", help="what becomes of an uneven edge")
    arguments = parser.parse_args(argv)
    settings = {k: v for k in _LAYOUT_KEYS if (v := getattr(arguments, k)) is not None}
    globs = [storage.make_absolute(glob) for glob in arguments.glob]
    print("\n".join(_format_recipe(globs, settings)))
    return 0


def _format_recipe(globs: Sequence[str], settings: Mapping[str, Any]) -> Iterator[str]:
    """The YAML of the likeliest layout that passes a trial, with the alternatives as comments."""
    job = compile_recipe(apply_flags(Recipe(input=tuple(globs)), settings))
    matched = match_files(job, job.source)
    if isinstance(job.source, ExampleSource):
        sections = _format_record_sections(job, job.source, matched.files)
    else:
        proposal = search_recipe(settings, matched.files)
        if "sample" not in settings and _are_dicom_slices(proposal, matched.files):
            with contextlib.suppress(ShardmillError):  # The files are no series.
                yield from list(_format_recipe(globs, {**settings, "sample": "directory"}))
                return
        formatters = _format_layout, _format_features, _format_failures, _format_suggestions
        sections = [list(format_section(proposal)) for format_section in formatters]
    yield f"# A recipe for {format_count(len(matched.files), 'file')}. Save it, then run:"
    yield "#   shardmill convert --recipe FILE.yaml"
    yield _format_entry("input", globs if len(globs) > 1 else globs[0])
    yield "# Splits hash paths relative to root. Keep it when input changes."
    yield _format_entry("root", matched.root)
    yield _format_entry("output", storage.join_path(os.getcwd(), "records"))
    for lines in filter(None, sections):
        yield from ["", *lines]


def _are_dicom_slices(proposal: Proposal, files: Sequence[InputFile]) -> bool:
    """Whether the inputs are DICOM files, with several in a directory on average."""
    file = proposal.trial.valid_partitions[0].locations[0].file
    with OpenedInput(proposal.trial.source, file) as opened:
        is_dicom = opened.get_format() is load_formats()["dicom"]
    return is_dicom and len(files) > 2 * len({os.path.dirname(file.path) for file in files})


def _format_record_sections(
    job: JobSpec, source: ExampleSource, files: Sequence[InputFile]
) -> list[list[str]]:
    source = source.resolve_layout(files)
    if not (partition := find_first_partition(source, files)):
        raise ShardmillError(f"{files[0].path} has no valid record. See `shardmill inspect`.")
    lines = ["# Each record is a sample. Each feature's name, and its name in the records."]
    lines.append("features:")
    for name, field in partition.fields.items():
        has_nan = source.value_types.get(name, {}).get("fill_value") == "nan"
        entry = _format_entry(name, {"path": name, "fill_value": "nan"} if has_nan else name)
        lines.append(f"  {entry}  {_format_comment(str(field))}")
    if splits := list(job.inputs.split_globs):
        lines.append(
            _format_comment(f"The splits {', '.join(splits)} are kept, unless split is set.")
        )
    return [lines, list(_format_optional_keys(partition.fields, splits))]


def _format_layout(proposal: Proposal) -> Iterator[str]:
    source = proposal.trial.source
    yield _format_comment("What one sample is: a row, file, directory, group, dataset or tile.")
    for ambiguity, chosen in proposal.decisions:
        yield from _format_warning(ambiguity.problem)
        yield _format_comment("This recipe takes the first of these choices:")
        index = ambiguity.choices.index(chosen)
        failed = [(settings, "failed a trial") for settings, _ in ambiguity.choices[:index]]
        for settings, description in [*ambiguity.choices[index:], *failed]:
            yield _format_comment(f"  {_format_flow(settings)[1:-1]}  ({description})")
    values = source.model_dump(mode="json", include={*_LAYOUT_KEYS, "axis"}, exclude_defaults=True)
    yield from map(_format_entry, values, values.values())
    if source.sample == "directory":
        yield from _format_warning(
            "Each series is one volume. With sample: file, each slice is one."
        )
    if source.pattern:
        yield from _format_warning("The files pair up by name, so some are read as companions.")
        yield _format_entry("pattern", source.pattern)
    if proposal.splits:
        yield from _format_warning("The names give the splits. Remove this key to split anew.")
        yield _format_entry("keep_splits", proposal.splits)


def _format_features(proposal: Proposal) -> Iterator[str]:
    source, partition = proposal.trial.source, proposal.trial.valid_partitions[0]
    hint = " '' is the array itself." * (Origin() in get_origins(source).values())
    yield _format_comment(f"Each feature's name, and where it comes from.{hint}")
    yield "features:"
    for name, origin in get_origins(source).items():
        keys = origin.model_dump(mode="json", exclude_defaults=True)
        entry = _format_entry(name, origin.path if keys.keys() <= {"path"} else keys)
        yield f"  {entry}  {_format_comment(str(partition.fields[name]))}"
    for name, error in proposal.dropped_features.items():
        yield from _format_warning(f"Left out '{name}', which failed a trial: {error}")
    for text in list(dict.fromkeys(note.text for note in proposal.trial.notes))[:_MAX_NOTES]:
        yield _format_comment(text[0].upper() + text[1:])
    location = partition.locations[0]
    with OpenedInput(source, location.file) as opened:
        names = opened.get_tree().list_attribute_names(location.path)
    if attributes := [name for name in names if not conventions.is_internal_attribute(name)]:
        yield _format_comment("Attributes that can be features too:")
        yield _format_comment(_format_entry("attrs", attributes))


def _format_failures(proposal: Proposal) -> Iterator[str]:
    failures, coverage = proposal.trial.failures, proposal.trial.coverage
    if failures:
        yield from _format_warning(
            "The trial found invalid samples, which max_invalid leaves out of the dataset. "
            "To keep them, repair their files and remove that key."
        )
        yield from (_format_comment(f"  {failure.message}") for failure in failures[:_MAX_NOTES])
        count = sum(failure.sample_count for failure in failures)
        # An extrapolation to all files is doubled for its sampling error.
        yield f"max_invalid: {count if coverage == 1 else math.ceil(2 * count / coverage)}"


def _format_suggestions(proposal: Proposal) -> Iterator[str]:
    trial, fields = proposal.trial, proposal.trial.valid_partitions[0].fields
    level = "sample"
    if trial.source.sample in ("row", "tile") and len(trial.valid_locations) > 1:
        level = "group" if trial.source.within else "file"
    return _format_optional_keys(fields, proposal.splits, trial.source.sample, level)


def _format_optional_keys(
    fields: Mapping[str, Field],
    kept_splits: Sequence[str],
    sample: Sample | None = None,
    level: str = "sample",
) -> Iterator[str]:
    arrays = {name: f for name, f in fields.items() if f.shape and f.dtype != STRING}
    remark = "samples are independent; or name a feature, such as a patient ID"
    if level != "sample":
        remark = f"use with split, or a {level} leaks; 'sample' if samples are independent"
    lines = ["Optional. Remove the # to use a line."]
    if sample == "file" and "image" in fields and "image" not in arrays:
        lines.append("decode: true  # as pixels; palette images need image_mode: index or rgb")
    steps: list[str] = []
    if level in fields:  # group_by rejects a level that is also the name of a feature.
        steps.append(f"  - rename: {{{level}: {level}_id}}")
        arrays.pop(level, None)
    if real_arrays := [name for name in arrays if not arrays[name].dtype.startswith("complex")]:
        name = max(real_arrays, key=lambda name: math.prod(n or 1 for n in arrays[name].shape))
        steps.append(f"  - cast: {_format_flow({name: 'float32'})}")
        steps.append(f"  - finite: {_format_flow([name])}")
        if not kept_splits or TRAIN in kept_splits:
            steps.append(_format_entry("normalize", {name: {}}))
    lines += ["steps:", *steps] if steps else []
    if not kept_splits:
        lines += ["split: {train: 0.8, test: 0.2}", f"group_by: {level}  # {remark}"]
    if sample == "tile" and level == "sample" and not kept_splits:
        lines.append("split_by: order  # contiguous ranges, since adjacent tiles would leak")
    lines += ["shuffle: 0  # a seed", "shard_size: 256MB"]
    return map(_format_comment, lines)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        # Only double quotes can keep line breaks and control characters on one line.
        return super().represent_scalar(tag, value, style if value.isprintable() else '"')


def _format_flow(value: Any) -> str:
    """Any value as one line of YAML."""
    options: dict[str, Any] = {"width": math.inf, "sort_keys": False, "allow_unicode": True}
    text: str = yaml.dump([value], Dumper=_Dumper, default_flow_style=True, **options)
    return text.strip()[1:-1]


def _format_entry(key: str, value: Any) -> str:
    return f"{_format_flow(key)}: {_format_flow(value)}"


def _format_comment(text: str) -> str:
    return f"# {escape_control_characters(text)}"


def _format_warning(text: str) -> Iterator[str]:
    return map(_format_comment, textwrap.wrap(f"CHECK THIS. {text}", _COMMENT_WIDTH))
