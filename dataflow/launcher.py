"""What the Flex Template runs: the pipeline that `--pipeline` names, with all other flags.

Dataflow adds `--template_location`, with which a pipeline leaves its job there and exits.
"""

import shlex
import sys
from collections.abc import Sequence

from shardmill.cli import COMMANDS
from shardmill.core.errors import UsageError
from shardmill.launcher.arguments import Parser
from shardmill.launcher.command import run_guarded, run_module
from shardmill.runners.runner import get_beam_parser

# `preprocess` is two jobs, and a template starts one.
PIPELINES = [
    name
    for name, (package, _) in COMMANDS.items()
    if package == "beam_pipelines" and name != "preprocess"
]


def validate_no_conflicts(user_flags: Sequence[str], launch_flags: Sequence[str]) -> None:
    """Beam keeps the last of two values for an option. List options, such as labels, keep both."""
    parser = Parser(add_help=False, parents=[get_beam_parser()])
    merged = vars(parser.parse_known_args([*user_flags, *launch_flags])[0])
    # With the order reversed, the user's value is the one that remains.
    for name, value in vars(parser.parse_known_args([*launch_flags, *user_flags])[0]).items():
        if value != merged[name] and not isinstance(value, list):
            raise UsageError(
                f"The parameter 'flags' sets {name} to '{value}', but the launch request sets it "
                f"to '{merged[name]}'. Remove it from 'flags', and set it in the launch request."
            )


def main() -> int:
    parser = Parser(prog="launcher.py", description=__doc__)
    parser.add_argument("--pipeline", required=True, choices=PIPELINES)
    # A template takes only the parameters that it declares, and each of them once.
    parser.add_argument("--flags", type=shlex.split, default=[], help="quoted as for a shell")
    options, remaining = parser.parse_known_args()
    validate_no_conflicts(options.flags, remaining)
    run_module(f"shardmill.beam_pipelines.{options.pipeline}", [*options.flags, *remaining])


if __name__ == "__main__":
    sys.exit(run_guarded(main))
