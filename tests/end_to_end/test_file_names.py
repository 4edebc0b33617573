"""Any valid name is published, and any other is refused before a shard is written."""

import os

import pytest
from PIL import Image

import shardmill
from tests.reference import convert, run_command

pytestmark = pytest.mark.slow

LATIN_1_NAME = os.fsdecode(b"caf\xe9")


def test_names_that_are_not_utf8(tmp_path):
    root, output = tmp_path / LATIN_1_NAME, tmp_path / f"{LATIN_1_NAME}.out"
    for class_name in (LATIN_1_NAME, "dog"):
        (root / class_name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(root / class_name / f"{LATIN_1_NAME}.png")
    manifest = convert(output, root, name_template="{stem}.gz")

    samples = [(sample["class_name"], sample["label"]) for sample in shardmill.open(output)]
    assert samples == [(b"caf\xe9", 0), (b"dog", 1)]
    assert convert(output, root, name_template="{stem}.gz") == manifest
    assert run_command("verify", output, "--all", errors="replace").returncode == 0
    assert run_command("report", output, errors="replace").returncode == 0


@pytest.mark.parametrize("name", ["rejected.jsonl", "manifest.json"])
def test_name_template_cannot_take_a_reserved_name(name):
    with pytest.raises(shardmill.UsageError, match=name):
        shardmill.Recipe(name_template=name + "/{index}.gz")
