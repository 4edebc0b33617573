"""Exports a dataset for tf.Transform or for TensorFlow Datasets."""

from shardmill import storage
from shardmill.console.progress import show_progress
from shardmill.console.terminal import print_stdout
from shardmill.core.errors import UsageError
from shardmill.export import directories
from shardmill.export.directories import PREPROCESSED_FLAG, PREPROCESSED_HELP
from shardmill.launcher.arguments import Parser


def main(argv: list[str]) -> int:
    parser = Parser(prog="shardmill export", description=__doc__)
    add = parser.add_argument
    format_help = "tft: a transform_fn with the steps and the normalisation; tfds: a copy for TFDS"
    add("format", type=str.lower, choices=["tft", "tfds"], help=format_help)
    add("dataset", metavar="DIR", help="the dataset's directory")
    add("--output", required=True, metavar="DIR", help="a new or empty directory")
    add(PREPROCESSED_FLAG, action="store_true", help=f"for tft: {PREPROCESSED_HELP}")
    flags = parser.parse_args(argv)
    directory, output = storage.make_absolute(flags.dataset), storage.make_absolute(flags.output)
    if flags.format == "tft":
        directories.require_tft("export", argv)
        _export_tft(directory, output, flags.preprocessed_inputs)
        return 0
    if flags.preprocessed_inputs:
        parser.error(f"{PREPROCESSED_FLAG} applies only to the format tft")
    from shardmill.export.tfds import export_tfds

    with show_progress() as context:
        splits = export_tfds(directory, output, context)
    print_stdout(f"Wrote {output}. Open it with: tfds.builder_from_directory({output!r})")
    for split, name in splits.items():
        if name != split:
            problem = f"TFDS does not accept the split name '{split}'"
            print_stdout(f"  Note: {problem}, so there it is '{name}'.")
    return 0


def _export_tft(directory: str, output: str, preprocessed_inputs: bool) -> None:
    from shardmill.export.serving_steps import plan_serving_steps

    manifest = directories.load_manifest_with_features(directory)
    with directories.prepare_empty_directory(output) as create_file:
        with show_progress() as context:
            steps = plan_serving_steps(
                directory, manifest, context, preprocessed_inputs=preprocessed_inputs
            )

        from shardmill.beam_pipelines.preprocess.analysis import analyze_dataset
        from shardmill.export.tft import ServingTransform
        from shardmill.runners.runner import Runner

        transform = ServingTransform.from_dataset(directory, manifest, steps)
        if transform.is_identity:
            raise UsageError(
                f"{directory} was not normalised and has no step to export, so there is nothing "
                "for a transform_fn to do. Convert with --normalize, or use shardmill preprocess."
            )
        files = analyze_dataset(transform, transform.inputs, Runner([], workers=0))
        # saved_model.pb is written last, since it marks the transform_fn as complete.
        for name in sorted(files, key=lambda name: name.endswith("saved_model.pb")):
            with create_file(name) as file:
                file.write(files[name])
    print_stdout(f"Wrote {output}. Open it with: tft.TFTransformOutput({output!r})")
    print_stdout("\n".join(transform.describe_inputs()))
