"""Searches the layouts that some files allow for the likeliest one that passes a trial."""

import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import pydantic

from shardmill import storage
from shardmill.cli.commands.init.trial import Trial, run_trial
from shardmill.core.batch import InputFile
from shardmill.core.errors import ShardmillError
from shardmill.core.rejection_reason import RejectionReason
from shardmill.engine.naming import TRAIN
from shardmill.engine.splitters import NameSplitter
from shardmill.input_formats import is_documentation_file
from shardmill.sources import patterns
from shardmill.sources.array_source import ArraySource
from shardmill.sources.layout import Origin
from shardmill.sources.layout_inference.ambiguity import AmbiguousLayoutError, Choice

MAX_CANDIDATES = 16
MAX_FEATURE_TRIALS = 200
MAX_INVALID_FRACTION = 0.1
"""Up to this fraction of failures is attributed to the inputs, and any more to the layout."""
MAX_UNREADABLE_FRACTION = 0.5
"""Unreadable files fail under every layout, so they have a separate limit."""
MAX_ROLES = 4
_MAX_REPORTED_ERRORS = 5
_TOKEN = re.compile(r"([^\W_]+)")
_LABEL_ROLES = frozenset(["y", "label", "labels", "masks", "targets"])

_Settings = Mapping[str, Any]
_Files = Sequence[InputFile]
_Pairing = dict[str, str]
"""The path template of each role. The first role has the most bytes, and is the input."""
_Errors = list[ShardmillError]
_Decisions = tuple[tuple[AmbiguousLayoutError, Choice], ...]
_Candidate = tuple[ArraySource, _Files, _Decisions]


class Proposal(NamedTuple):
    trial: Trial
    decisions: _Decisions
    dropped_features: dict[str, str]
    """The features that failed the trial, each with its first error."""
    splits: Sequence[str]
    """The splits that the inputs are in already."""


def search_recipe(settings: _Settings, files: _Files) -> Proposal:
    """Raises `ShardmillError` with the errors of the candidates if none of them is usable."""
    errors: _Errors = []
    candidates = _list_candidates(settings, files, errors)
    for source, input_files, decisions in islice(candidates, MAX_CANDIDATES):
        trial = run_trial(source, input_files)
        if proposal := _build_proposal(trial, input_files, decisions):
            return proposal
        problem = trial.failures[0].message if trial.failures else "the files hold no samples."
        within = f" within {trial.source.within}" if trial.source.within else ""
        errors.append(ShardmillError(f"sample: {trial.source.sample}{within}: {problem}"))
    messages = list(dict.fromkeys(map(str, errors)))[:_MAX_REPORTED_ERRORS]
    lines = "".join(f"\n  {line}" for message in messages for line in message.splitlines())
    error = ShardmillError(
        f"Found no recipe that converts these files:{lines}\n"
        "Narrow the glob to files of one layout, or see their contents with `shardmill inspect`."
    )
    error.exit_code = min((cause.exit_code for cause in errors), default=1)
    raise error


def _list_candidates(settings: _Settings, files: _Files, errors: _Errors) -> Iterator[_Candidate]:
    """Yields the likeliest first, and adds to `errors` why other settings do not resolve."""
    if members := _find_archive_members(files):
        yield from _resolve_pairing({"sample": "file", **settings}, files, members)
    pairings = list(_find_pairings([f for f in files if not is_documentation_file(f.path)]))
    # Inputs and labels may have equal dtypes, and would then pass a trial as samples of one kind.
    labelled = [roles for roles in pairings if _LABEL_ROLES.intersection(map(str.lower, roles))]
    for pairing in labelled:
        yield from _resolve_pairing(settings, files, pairing)
    yield from _resolve_choices(settings, files, (), errors)
    for pairing in (roles for roles in pairings if roles not in labelled):
        yield from _resolve_pairing(settings, files, pairing)
    if not settings:  # An unambiguous layout offers no choices, and may still fail.
        choice = Choice({"sample": "file"}, "each file is a sample")
        ambiguity = AmbiguousLayoutError("The inferred layout failed a trial.", [choice])
        yield from _resolve_choices(choice.settings, files, ((ambiguity, choice),), errors)


def _resolve_choices(
    settings: _Settings, files: _Files, decisions: _Decisions, errors: _Errors
) -> Iterator[_Candidate]:
    """Follows each choice of each ambiguity, depth first. A choice never overrides `settings`."""
    try:
        source = _create_source(settings).resolve_layout(files)
    except AmbiguousLayoutError as ambiguity:
        choices = [c for c in ambiguity.choices if c.settings.keys() - settings.keys()]
        if not choices:
            errors.append(ambiguity)
        for choice in choices:
            path = (*decisions, (ambiguity, choice))
            yield from _resolve_choices({**choice.settings, **settings}, files, path, errors)
    except pydantic.ValidationError:
        return  # The choice contradicts a flag, as tiles do --sample row.
    except ShardmillError as error:
        errors.append(error)
    else:
        yield source, files, decisions


def _create_source(settings: _Settings) -> ArraySource:
    source = ArraySource(**{key: value for key, value in settings.items() if key != "keep_splits"})
    splits = settings["keep_splits"].split(",") if "keep_splits" in settings else ()
    return source.with_split_globs(dict.fromkeys(splits, ()))


def _resolve_pairing(settings: _Settings, files: _Files, pairing: _Pairing) -> Iterator[_Candidate]:
    """Reads the other roles of `pairing` as companions of the first."""
    (main_role, pattern), *companions = pairing.items()
    features = {main_role: "", **{role: {"file": template} for role, template in companions}}
    if "cls" in dict(companions):  # WebDataset's class index, as text.
        features["cls"] = {"file": pairing["cls"], "read_as": "number"}
    settings = {**settings, "pattern": pattern, "features": features}
    source = _create_source(settings)
    files = [file for file in files if source.list_companions(file.path) is not None]
    for source, _, decisions in _resolve_choices(settings, files, (), []) if files else ():
        origins = get_origins(source)
        # A name starts with its role, as in `y/y`, which is removed unless names would collide.
        shortened = {name.partition("/")[2] or name: origin for name, origin in origins.items()}
        is_unique = len(shortened) == len(origins)
        yield _with_features(source, shortened) if is_unique else source, files, decisions


def _build_proposal(trial: Trial, files: _Files, decisions: _Decisions) -> Proposal | None:
    """Drops the features that make `trial` fail. None if no array remains."""
    dropped: dict[str, str] = {}
    while (
        trial.get_failure_fraction(RejectionReason.UNREADABLE_FILE) > MAX_INVALID_FRACTION
        or trial.get_failure_fraction() >= MAX_UNREADABLE_FRACTION
    ):
        failing = _find_failing_features(trial)
        kept = {n: origin for n, origin in get_origins(trial.source).items() if n not in failing}
        if not failing or not any(origin.is_array for origin in kept.values()):
            return None
        dropped |= failing
        trial = run_trial(_with_features(trial.source, kept), files)
    return Proposal(trial, decisions, dropped, _find_splits(trial, files, decisions))


def _find_splits(trial: Trial, files: _Files, decisions: _Decisions) -> list[str]:
    """The split names in the paths of the files or else of their groups, if each has one."""
    for _, choice in decisions:
        if names := choice.settings.get("keep_splits"):
            return names.split(",")
    file_keys = [(file.key, "") for file in files if not is_documentation_file(file.path)]
    for keys in (file_keys or [(file.key, "") for file in files], sorted(trial.valid_locations)):
        paths = (f"{key}/{path}".split("/") for key, path in keys)
        splits = [next(filter(None, map(patterns.find_split_name, path)), "") for path in paths]
        splitter = NameSplitter(tuple(sorted(set(splits), key=lambda name: (name != TRAIN, name))))
        is_followed = (splitter.find_path_split(*k) == s for k, s in zip(keys, splits, strict=True))
        if all(splits) and len(splitter.names) > 1 and all(is_followed):
            return list(splitter.names)
    return []


def _find_failing_features(trial: Trial) -> dict[str, str]:
    """Bisects the features, on one failing and one valid file, for those that fail alone."""
    failed_files = [f.file for f in trial.failures if f.reason != RejectionReason.UNREADABLE_FILE]
    valid_files = [partition.locations[0].file for partition in trial.valid_partitions[:1]]
    files = list(dict.fromkeys(valid_files + failed_files[:1]))
    origins, failing = get_origins(trial.source), dict[str, str]()
    pending = [list(origins)] if failed_files else []
    for _ in range(MAX_FEATURE_TRIALS):
        if not pending:
            return failing
        names = pending.pop()
        subset = _with_features(trial.source, {name: origins[name] for name in names})
        failures = run_trial(subset, files).failures
        if failures and len(names) == 1:
            failing[names[0]] = failures[0].message
        elif failures:
            pending += [names[len(names) // 2 :], names[: len(names) // 2]]
    return {}


def get_origins(source: ArraySource) -> dict[str, Origin]:
    assert isinstance(source.features, dict)
    return source.features


def _with_features(source: ArraySource, features: dict[str, Origin]) -> ArraySource:
    return source.model_copy(update={"features": features})


def _find_archive_members(files: _Files) -> _Pairing:
    """Finds WebDataset's layout: the members of an archive that share a stem are one sample."""
    sizes, counts = Counter[str](), Counter[str]()
    for file in files:
        suffix = posixpath.basename(file.key).partition(".")[2]
        if suffix and storage.find_archive(file.path):
            sizes[suffix] += 0 if is_documentation_file(file.path) else file.info.size
            counts[suffix] += 1
    min_count = max(max(counts.values(), default=0) * (1 - MAX_INVALID_FRACTION), 2)
    suffixes = [suffix for suffix, _ in sizes.most_common() if counts[suffix] >= min_count]
    return {suffix: f"{{key}}.{suffix}" for suffix in suffixes} if len(suffixes) > 1 else {}


def _find_pairings(files: _Files) -> Iterator[_Pairing]:
    """Finds complete sets of files that differ in one token, their role: `a_x.h5`, `a_y.h5`."""
    keys = [_TOKEN.split(file.key) for file in files]
    columns = [set(column) for column in zip(*keys, strict=False)]
    if len(set(map(len, keys))) != 1 or any(len(separators) > 1 for separators in columns[::2]):
        return
    tokens = [
        f"{{part{index // 2}}}" if len(column) > 1 else re.sub("[{}]", r"\g<0>\g<0>", token)
        for index, (token, column) in enumerate(zip(keys[0], columns, strict=True))
    ]
    for index, roles in enumerate(columns):
        are_splits = all(map(patterns.find_split_name, roles))
        if not 2 <= len(roles) <= MAX_ROLES or any(map(str.isdecimal, roles)) or are_splits:
            continue
        stems = {(*key[:index], *key[index + 1 :]) for key in keys}
        if len(stems) * len(roles) == len(files):
            sizes = Counter[str]()
            for key, file in zip(keys, files, strict=True):
                sizes[key[index]] += file.info.size
            prefix, suffix = "".join(tokens[:index]), "".join(tokens[index + 1 :])
            yield {role: prefix + role + suffix for role, _ in sizes.most_common()}
