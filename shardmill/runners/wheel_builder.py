"""Builds a wheel of the running shardmill, for remote workers.

It reads the files of the imported packages, so a checkout and an install need no build tools.
"""

import base64
import csv
import hashlib
import importlib
import io
import sys
import zipfile
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from apache_beam.options import pipeline_options as views
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardmill.console.terminal import print_stderr
from shardmill.runners.user_modules import list_imports

_PACKAGES = ("shardmill", "shardmill.beam_pipelines", "shardmill.transforms")
_WHEEL_FILE = "Wheel-Version: 1.0\nGenerator: shardmill\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def stage_wheel(
    code: object, extras: Collection[str], options: views.PipelineOptions, directory: Path
) -> None:
    """Adds a wheel of shardmill and of the user's modules that `code` needs to `options`."""
    setup = options.view_as(views.SetupOptions)
    image = options.view_as(views.WorkerOptions).sdk_container_image
    has_image = bool(image or options.view_as(views.PortableOptions).environment_config)
    extras = set(extras) | ({"tensorflow"} if "tensorflow_transform" in sys.modules else set())
    requirements = list(_list_requirements(extras, pinned=not has_image))
    imports = list_imports(code)
    if not (has_image or setup.requirements_file or setup.setup_file or setup.extra_packages):
        # Libraries are not added as requirements: a private name may be another package on PyPI.
        known = {canonicalize_name(requirement.name) for requirement in requirements}
        for module, distributions in metadata.packages_distributions().items():
            if not known.isdisjoint(map(canonicalize_name, distributions)):
                imports.libraries.discard(module)
        if names := ", ".join(sorted(imports.libraries)):
            print_stderr(
                f"Note: the recipe imports {names}. If the workers' image lacks that, "
                "add --requirements_file or --sdk_container_image."
            )
    wheel = _build_wheel(directory, requirements, imports.files)
    setup.extra_packages = [str(wheel), *(setup.extra_packages or ())]


def _list_requirements(extras: Collection[str], *, pinned: bool) -> Iterator[Requirement]:
    """With `pinned`, workers get the codec versions of this machine, and so write the same bytes."""
    for requirement in map(Requirement, metadata.requires("shardmill") or ()):
        marker, requirement.marker = requirement.marker, None
        if not marker or any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            with suppress(metadata.PackageNotFoundError):
                exact = Requirement(f"any=={metadata.version(requirement.name).partition('+')[0]}")
                requirement.specifier = exact.specifier if pinned else requirement.specifier
            yield requirement


def _build_wheel(directory: Path, requirements: list[Requirement], files: dict[str, Path]) -> Path:
    version = metadata.version("shardmill")
    info = f"shardmill-{version}.dist-info"
    sources = sorted([*_list_package_files(), *files.items()])
    contents = {name: file.read_bytes() for name, file in sources}
    header = ["Metadata-Version: 2.1", "Name: shardmill", f"Version: {version}"]
    lines = [*header, *(f"Requires-Dist: {requirement}" for requirement in requirements), ""]
    contents[f"{info}/METADATA"] = "\n".join(lines).encode()
    contents[f"{info}/WHEEL"] = _WHEEL_FILE.encode()
    writer = csv.writer(record := io.StringIO())
    for name, data in contents.items():
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
        writer.writerow((name, f"sha256={digest}", len(data)))
    writer.writerow((f"{info}/RECORD", "", ""))
    contents[f"{info}/RECORD"] = record.getvalue().encode()
    path = directory / f"shardmill-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        for name, data in contents.items():
            wheel.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return path


def _list_package_files() -> Iterator[tuple[str, Path]]:
    for package in _PACKAGES:
        directory = Path(importlib.import_module(package).__path__[0])
        for file in directory.rglob("*"):
            if file.suffix in (".py", ".html") and file.is_file():
                yield f"{package.replace('.', '/')}/{file.relative_to(directory).as_posix()}", file
