"""Argument parsers. Those of the pipelines generate their flags from the fields of `Recipe`."""

import argparse
import re
import sys
from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise
from typing import Any, NoReturn, override

from shardmill.core.errors import UsageError, format_feature_hint, format_suggestion

_FLAG_PREFIX = re.compile(r"--?[A-Za-z]")
_FLAG_NAME = re.compile(r"(?<=^--)[\w-]+(?==|$)")
_BOOLEANS = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


class _StoreOnceAction(argparse.Action):
    """Rejects conflicting values, of which argparse would silently keep the last."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: str | None = None) -> None:
        previous = getattr(parsed, self.dest, self.default)
        if previous not in (self.default, value):
            parser.error(f"{flag} takes one value, and got '{previous}' and '{value}'")
        setattr(parsed, self.dest, value)


class _JoinAction(argparse.Action):
    """`--flag a --flag b` means `--flag a,b`."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: str | None = None) -> None:
        previous = getattr(parsed, self.dest, value)
        setattr(parsed, self.dest, value if previous == value else f"{previous},{value}")


class Parser(argparse.ArgumentParser):
    """Accepts `-` for `_` in flags but no abbreviations, and raises `UsageError`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{"allow_abbrev": False, **kwargs})
        self.register("action", None, _StoreOnceAction)
        self.register("action", "join", _JoinAction)
        self.actions_by_flag = self._option_string_actions  # argparse has no public accessor.

    @override
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See {self.prog} --help.")

    @override
    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        arguments, disabled_names = [], []
        for argument in sys.argv[1:] if args is None else args:
            argument = _FLAG_NAME.sub(lambda name: name[0].replace("-", "_"), argument)
            flag, _, value = argument.partition("=")
            action = self.actions_by_flag.get(flag)
            # Airflow and Flex Templates pass a value to a boolean flag, as in --flag=False.
            if not (action and action.nargs == 0 and value.lower() in _BOOLEANS):
                arguments.append(argument)
            elif _BOOLEANS[value.lower()]:
                arguments.append(flag)
            else:
                disabled_names.append(action.dest)
        parsed, unknown = super().parse_known_args(arguments, namespace)
        for name in disabled_names:
            if getattr(parsed, name, None) is True:
                self.error(f"--{name} is given as both true and false")
            setattr(parsed, name, False)
        return parsed, unknown

    @override
    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = self.parse_known_args(args, namespace)
        self._reject_unknown(unknown)
        return parsed

    def _reject_unknown(self, unknown: Sequence[str], other_flags: Iterable[str] = ()) -> None:
        if flags := [item.partition("=")[0] for item in unknown if item.startswith("-")]:
            hint = format_suggestion(flags[0], [*self.actions_by_flag, *other_flags])
            if self.prog == "shardmill convert":
                hint = format_feature_hint(flags[0]) or hint
            raise UsageError(f"There is no flag {flags[0]}.{hint} See {self.prog} --help.")
        if unknown:
            self.error(f"'{unknown[0]}' belongs to no flag")


class PipelineParser(Parser):
    """Omits absent flags from the result, so that they override nothing in a recipe."""

    def __init__(self, name: str, description: str | None) -> None:
        super().__init__(f"shardmill {name}", "%(prog)s [FLAGS]", description)
        self.epilog = "Beam's options, such as --runner and --project, pass through."
        self.argument_default = argparse.SUPPRESS
        self._has_positionals = False

    def add_positionals(self, metavar: str, description: str) -> None:
        """Collects the positional arguments, at any position, under the key `words`.

        An argparse positional would consume the value of one of Beam's options.
        """
        self.add_argument_group(metavar, description)
        self.usage = f"%(prog)s {metavar} [FLAGS]"
        self._has_positionals = True

    def add_recipe_flags(
        self, section: str, without: Collection[str] = (), **help_overrides: str
    ) -> Any:
        """Adds the flag of each `Recipe` field in `section`, and returns the argument group."""
        from shardmill.recipe import Recipe  # Commands that only read a dataset do not need it.

        group = self.add_argument_group(section) if section else self
        for name, flag in Recipe.list_flags():
            if flag.section == section and name not in without:
                options: Any = {"action": flag.action if flag.metavar else "store_true"}
                options |= {"metavar": flag.metavar} if flag.metavar else {}
                options |= {"nargs": "+"} if flag.action == "extend" else {}
                group.add_argument(f"--{name}", help=help_overrides.get(name, flag.help), **options)
        return group

    def add_shared_flags(self, *, without: Collection[str] = (), **help_overrides: str) -> None:
        """`help_overrides` is for the flags whose default or values differ in this pipeline."""
        for section in ("shards", "splits and order", "running"):
            group = self.add_recipe_flags(section, without, **help_overrides)
        if "preflight" not in without:
            description = "check the files and forecast the result, writing nothing"
            group.add_argument("--preflight", action="store_true", help=description)

    def parse_flags(self, argv: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Returns the pipeline's flags by name, and the arguments for Beam."""
        parsed, remaining = self.parse_known_args(argv)
        if self._has_positionals and not any(map(_FLAG_PREFIX.match, remaining)):
            parsed.words, remaining = remaining, []
        if remaining:
            from shardmill.runners.runner import get_beam_parser

            beam = Parser(prog=self.prog, add_help=False, parents=[get_beam_parser()])
            actions = beam.actions_by_flag
            if self._has_positionals:
                arguments, parsed.words, remaining = remaining, [], []
                for previous, argument in pairwise(["", *arguments]):
                    is_value = previous in actions and actions[previous].nargs != 0
                    is_for_beam = is_value or _FLAG_PREFIX.match(argument)
                    (remaining if is_for_beam else parsed.words).append(argument)
            self._reject_unknown(beam.parse_known_args(remaining)[1], actions)
        return vars(parsed), remaining
