"""Errors that a user can cause. The CLI prints each as one message, with no traceback."""

import difflib
import shlex
from collections.abc import Iterable

MAX_LISTED_FILES = 50


class ShardmillError(Exception):
    """The data or the run failed."""

    exit_code = 1


class UsageError(ShardmillError):
    """The command or the recipe is wrong."""

    exit_code = 2


class Invalid(ShardmillError):
    """A file or a sample cannot be used. It is rejected, and counts against `max_invalid`.

    `reason` is the category in the summary, such as "missing key". `detail` gives the expected
    and the actual value. A transient I/O error is never `Invalid`.
    """

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = str(reason)
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns " Did you mean ...?" when one of `choices` is close to `word`, else ""."""
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), choices_by_lowercase, n=1)
    return f" Did you mean '{choices_by_lowercase[matches[0]]}'?" if matches else ""


_FEATURE_HINTS = {
    "filter where map map_batch flat_map apply lambda function transform augment": (
        "For your own function, write the recipe in Python with shardmill.Filter, Map, FlatMap or "
        "MapBatch in its steps."
    ),
    "resize rescale crop center_crop pad image_size": (
        "Use the step 'resize: {image: {size: [224, 224], fit: crop}}' in a recipe's steps."
    ),
    "clip clamp": "Use the step 'clip: {x: [0, 1]}' in a recipe's steps.",
    "decode_image decode_jpeg decode_png": "Use the step 'decode_image: [x]' in a recipe's steps.",
    "normalize normalise standardize zscore quantiles": "Use the recipe key 'normalize'.",
    "join merge labels label_file": "For labels from a table, use the recipe key 'join'.",
    "deduplicate dedup dedupe unique distinct": "Use the recipe key 'deduplicate'.",
    "encodings encode jpeg png": "Use the recipe key 'encodings', as in {image: jpeg}.",
    "folds kfold k_fold cross_validation": "Use the recipe key 'folds'.",
    "stratify stratified": "Use the recipe key 'stratify'.",
}


def format_feature_hint(word: str) -> str:
    """Names the feature that an unknown step, key or flag `word` stands for, or returns ""."""
    word = word.lower().strip("-")
    return next((f" {hint}" for names, hint in _FEATURE_HINTS.items() if word in names.split()), "")


def create_missing_extra_error(subject: str, extra: str) -> ShardmillError:
    """Reports that `subject` needs the optional dependency group `extra`."""
    from importlib.metadata import requires

    from packaging.requirements import Requirement

    packages = []
    for requirement in map(Requirement, requires("shardmill") or ()):
        marker, requirement.marker = requirement.marker, None
        if marker and marker.evaluate({"extra": extra}) and not marker.evaluate({"extra": ""}):
            packages.append(str(requirement))
    return ShardmillError(
        f"{subject} needs the [{extra}] extra. Run: pip install {shlex.join(packages)}\n"
        f'Or, in a shardmill checkout: pip install ".[{extra}]"'
    )


def create_unpicklable_error(subject: str, error: Exception) -> UsageError:
    return UsageError(
        f"{subject} uses something that cannot be sent to a worker ({error}). Read what it needs "
        "into an array first, or open files inside the function."
    )


def create_output_exists_error(output: str, difference: str) -> ShardmillError:
    return ShardmillError(
        f"{output} holds a dataset with {difference}. Replace it with --overwrite, "
        "or choose another --output."
    )
