"""Makes a few small scenes, converts them with `shardmill scenes`, and checks the result."""

import os
import shlex
import sys

from shardmill.beam_pipelines import scenes
from shardmill.cli.commands.verify import main as verify
from shardmill.console.terminal import print_stdout
from shardmill.launcher.arguments import Parser
from shardmill.synthetic import write_scene

_SCENE_COUNT, _CAMERAS_PER_HOUSE = 24, 6


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill demo", description=__doc__)
    add = parser.add_argument
    add("--output", default="shardmill-demo", metavar="DIR", help="the output directory")
    directory = parser.parse_args(argv).output
    source, dataset = os.path.join(directory, "scenes"), os.path.join(directory, "dataset")

    if not os.path.exists(source):
        remark = "Some are dark, and one lacks a file."
        print_stdout(f"Making {_SCENE_COUNT} small scenes in {source}. {remark}")
        draft = f"{source}.draft"  # So that an interrupted demo leaves no partial input.
        sizes = {"side": 128, "grid": 16, "channels": 16}
        for index in range(_SCENE_COUNT):
            house, camera = divmod(index, _CAMERAS_PER_HOUSE)
            write_scene(draft, f"house{house}", camera, seed=index, dark=index % 8 == 5, **sizes)
        os.remove(os.path.join(draft, "house2", "blenderproc", "4.hdf5"))
        os.rename(draft, source)
    arguments = ["--input", source, "--output", dataset, "--records_per_shard", "8"]
    print_stdout(f"\n$ shardmill scenes {shlex.join(arguments)}")
    scenes.main(arguments)
    print_stdout(f"\n$ shardmill verify {shlex.quote(dataset)} --source --all")
    if status := verify([dataset, "--source", "--all"]):
        return status

    is_installed = os.path.basename(sys.argv[0]) == "shardmill"
    program = shlex.quote(sys.argv[0]) if is_installed else "shardmill"
    quoted = shlex.quote(dataset)
    commands = f"inspect {quoted}", f"report {quoted}", "init 'your/files/*.h5'"
    print_stdout(f"\n  {program} ".join(["\nTry next:", *commands]))
    return 0
