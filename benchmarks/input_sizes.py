"""Runs a job again on a tenth of its input, to show that memory does not grow with it."""

from benchmarks.job import Bound, Run, build_cli_command

INPUT_FRACTIONS = {"all": 1.0, "tenth": 0.1}
SMALL_INPUT_RUN = "shardmill on a tenth"
CONSTANT_MEMORY_BOUND = Bound("peak_bytes", "shardmill", 1.3, divided_by=SMALL_INPUT_RUN)


def create_sized_runs(*arguments: str) -> list[Run]:
    """Runs of shardmill, with each of `SIZES` substituted for `{size}`."""
    return [
        Run(name, build_cli_command(*(argument.replace("{size}", size) for argument in arguments)))
        for name, size in zip(["shardmill", SMALL_INPUT_RUN], INPUT_FRACTIONS, strict=True)
    ]
