#!/usr/bin/env python3
"""Builds the image and the Flex Template unless this source has them already, and launches a job.

It needs only gcloud, signed in. Without a pipeline it builds, and launches nothing.
"""

import argparse
import hashlib
import json
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
FILES = ["pyproject.toml", "setup.py", "README.md", "LICENSE", "dataflow/metadata.json"]
GLOBS = ["dataflow/launcher.py", "shardmill/**/*", "beam_pipelines/**/*", "transforms/**/*"]
LAUNCH_OPTIONS = {
    "project": "--project",
    "region": "--region",
    "service_account_email": "--service-account-email",
    "network": "--network",
    "subnetwork": "--subnetwork",
    "temp_location": "--temp-location",
    "staging_location": "--staging-location",
    "num_workers": "--num-workers",
    "max_num_workers": "--max-workers",
    "machine_type": "--worker-machine-type",
}
"""Beam's options that belong in the launch request, each with its flag in gcloud."""


class StoreOnceAction(argparse.Action):
    """Rejects conflicting values, of which argparse would silently keep the last."""

    def __call__(self, parser: Any, parsed: Any, value: Any, flag: Any = None) -> None:
        if (previous := getattr(parsed, self.dest)) not in (None, value):
            parser.error(f"{flag} takes one value, and got '{previous}' and '{value}'")
        setattr(parsed, self.dest, value)


def copy_source(directory: Path) -> str:
    """Copies only what the image needs, so that no data is uploaded. Returns its digest."""
    files = {"Dockerfile": ROOT / "dataflow/Dockerfile"}
    for file in (file for glob in FILES + GLOBS for file in sorted(ROOT.glob(glob))):
        if file.is_file() and file == file.resolve() and file.suffix != ".pyc":
            files[file.relative_to(ROOT).as_posix()] = file
    digest = hashlib.sha256()
    for name, file in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, directory / name)
        digest.update(name.encode() + file.read_bytes())
    return digest.hexdigest()[:12]


def compute_short_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def get_job_name(flags: list[str]) -> str:
    """Dataflow runs one job of a name at a time, which makes this a lock on the output."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--output", default=shlex.join(flags))  # A recipe may name it instead.
    return f"shardmill-{compute_short_hash(parser.parse_known_args(flags)[0].output.rstrip('/'))}"


def parse_options() -> argparse.Namespace:
    """Launch options count also after the pipeline's name, and are removed from `flags`."""
    launch = argparse.ArgumentParser(add_help=False, allow_abbrev=False)

    def add_option(name: str, action: Any = StoreOnceAction, **settings: Any) -> None:
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        launch.add_argument(*spellings, action=action, **settings)

    for name in LAUNCH_OPTIONS:
        add_option(name, help="required" if name in ("project", "region") else None)
    add_option("no_use_public_ips", "store_true", help="private IPs for the launcher and workers")
    add_option("job_name", help="by default from --output, so that one job writes there at a time")
    add_option("sdk_container_image", help="the workers' image, by default the template's")
    parser = argparse.ArgumentParser(description=__doc__, parents=[launch], allow_abbrev=False)
    add = parser.add_argument
    add("--repository", required=True, help="a Docker repository in Artifact Registry")
    add("--folder", required=True, metavar="gs://BUCKET/DIR", help="for templates and Beam's files")
    add("pipeline", nargs="?", help="such as convert")
    add("flags", nargs=argparse.REMAINDER, help="the pipeline's own flags")
    options = parser.parse_args()
    options.flags = launch.parse_known_args(options.flags, options)[1]
    if not (options.project and options.region):
        parser.error("--project and --region are required")
    return options


def list_launch_flags(options: argparse.Namespace, directory: str) -> list[str]:
    values = {"temp_location": f"{directory}/tmp", "staging_location": f"{directory}/staging"}
    values |= {name: value for name in LAUNCH_OPTIONS if (value := getattr(options, name))}
    del values["project"]  # Every gcloud command gets it.
    flags = [f"{LAUNCH_OPTIONS[name]}={value}" for name, value in values.items()]
    return [*flags, "--disable-public-ips"] if options.no_use_public_ips else flags


def main() -> None:
    options = parse_options()
    directory = options.folder.rstrip("/")

    def run_gcloud(*arguments: str, quiet: bool = False) -> bool:
        command = ["gcloud", *arguments, f"--project={options.project}"]
        return subprocess.run(command, check=not quiet, capture_output=quiet).returncode == 0

    with tempfile.TemporaryDirectory() as temporary_directory:
        source = Path(temporary_directory, "source")
        tag = copy_source(source)
        image = f"{options.region}-docker.pkg.dev/{options.project}/{options.repository}/shardmill:{tag}"
        template = f"{directory}/templates/shardmill-{compute_short_hash(image)}.json"
        if not run_gcloud("storage", "objects", "describe", template, quiet=True):
            run_gcloud("builds", "submit", str(source), f"--tag={image}")
            settings = ["--sdk-language=PYTHON", f"--metadata-file={source}/dataflow/metadata.json"]
            run_gcloud(
                "dataflow", "flex-template", "build", template, f"--image={image}", *settings
            )
        print(f"The template is {template}, and its image {image}.", flush=True)
        if not options.pipeline:
            return
        worker_image = options.sdk_container_image or image
        parameters = {"pipeline": options.pipeline, "sdk_container_image": worker_image}
        if options.flags:
            parameters["flags"] = shlex.join(options.flags)
        # On its command line, gcloud would split the parameters at each comma.
        flags_file = Path(temporary_directory, "flags.json")
        flags_file.write_text(json.dumps({"--parameters": parameters}))
        name = options.job_name or get_job_name(options.flags)
        run_gcloud(
            *("dataflow", "flex-template", "run", name),
            f"--template-file-gcs-location={template}",
            *list_launch_flags(options, directory),
            f"--flags-file={flags_file}",
        )


if __name__ == "__main__":
    if not shutil.which("gcloud") and not {"-h", "--help"} & set(sys.argv):
        sys.exit("error: gcloud is not on the PATH. Install the Google Cloud CLI, and sign in.")
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"error: `{shlex.join(error.cmd[:4])}` failed. Its own message is above.")
