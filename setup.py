"""Installs `beam_pipelines/` and `transforms/` below `shardmill`, the only top-level name."""

from setuptools import find_packages, setup

DIRECTORY_BY_PACKAGE = {
    "shardmill.beam_pipelines": "beam_pipelines",
    "shardmill.transforms": "transforms",
}
SUBPACKAGES = [
    f"{name}.{child}"
    for name, directory in DIRECTORY_BY_PACKAGE.items()
    for child in find_packages(directory)
]

setup(
    packages=sorted(
        {*find_packages(include=["shardmill", "shardmill.*"]), *DIRECTORY_BY_PACKAGE, *SUBPACKAGES}
    ),
    package_dir={"shardmill": "shardmill", **DIRECTORY_BY_PACKAGE},
    package_data={"shardmill": ["py.typed"], "": ["*.html", "*.jinja"]},
)
