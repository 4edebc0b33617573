"""The `shardmill` command. It imports the module of a subcommand by name, and runs it."""

import sys
from typing import NoReturn

from shardmill.core.errors import UsageError, format_suggestion
from shardmill.launcher.command import run_guarded, run_module

COMMANDS = {
    "demo": ("cli.commands", "make small scenes, convert them and check the result"),
    "convert": ("beam_pipelines", "HDF5, numpy or image files to TFRecord shards"),
    "init": ("cli.commands", "print a commented recipe for some files"),
    "scenes": ("beam_pipelines", "SingleViewReconstruction's renders and voxels to shards"),
    "calorimeter": ("beam_pipelines", "calorimeter events to shards, with grid labels"),
    "pose": ("beam_pipelines", "raw depth and label frames to shards"),
    "gqn": ("beam_pipelines", "GQN TFRecords to .pt.gz files"),
    "reshard": ("beam_pipelines", "any TFRecord files to new shards, records unchanged"),
    "pyramid": ("beam_pipelines", "split StyleGAN's levels into parts"),
    "preprocess": ("beam_pipelines", "run a tf.Transform preprocessing_fn over a dataset"),
    "inspect": ("cli.commands", "show what is in a source file, a TFRecord file or a dataset"),
    "verify": ("cli.commands", "check a dataset, also against its source files"),
    "report": ("cli.commands", "write an HTML page on a dataset"),
    "export": ("cli.commands", "export a dataset for tf.Transform or TFDS"),
}


def main() -> NoReturn:
    name, *argv = sys.argv[1:] or ["--help"]
    if name in COMMANDS:
        run_module(f"shardmill.{COMMANDS[name][0]}.{name}", argv)
    sys.exit(run_guarded(lambda: _run_global_option(name)))


def _run_global_option(option: str) -> int:
    if option == "--version":
        from importlib.metadata import version

        print(f"shardmill {version('shardmill')}")
    elif option in ("-h", "--help", "help"):
        print("usage: shardmill COMMAND [FLAGS]\n\nTurns training data into sharded TFRecords.\n")
        for name, (_, description) in COMMANDS.items():
            print(f"  {name:<12} {description}")
        print("\n`shardmill COMMAND --help` lists a command's flags.")
    else:
        raise UsageError(
            f"'{option}' is not a command.{format_suggestion(option, COMMANDS)} See shardmill --help."
        )
    return 0
