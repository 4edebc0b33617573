import re
import sys

import numpy as np
import pytest

import shardmill as sm
from shardmill.recipe.code_digest import compute_code_digest
from shardmill.recipe.compiler import describe_recipe
from shardmill.recipe.loading import apply_flags, load_recipe

CLEAN = """\
input: data/*.h5
sample: row
steps:
  - slice: {x: "1:3"}
  - min_nonzero: {x: 0.8}
  - in_range: {x: [0.001, null]}
  - finite: [x, no]
split: {train: 0.8, test: 0.2}
shard_size: 256000000
records_per_shard:
compression: gzip
limit: 1000
"""


def load_text(tmp_path, text, name="recipe.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return sm.load_recipe(str(tmp_path / name))


def test_yaml_and_python_build_the_same_recipe(tmp_path):
    steps = [sm.Slice("x", "1:3"), sm.MinNonzero("x", 0.8), sm.InRange("x", (1e-3, None))]
    expected = sm.Recipe(
        input="data/*.h5",
        sample="row",
        steps=[*steps, sm.Finite("x"), sm.Finite("no")],
        split={"train": 0.8, "test": 0.2},
        shard_size=256_000_000,
        limit=1000,
    )
    described = describe_recipe(load_text(tmp_path, CLEAN))
    assert described == describe_recipe(expected)
    assert sm.Recipe.model_validate(described).steps == expected.steps


@pytest.mark.parametrize(
    "typed",
    [
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("gzip", "GZip").replace("row", "Row"),
        CLEAN.replace("0.001", "1e-3").replace("1000\n", "1e3\n"),
        CLEAN.replace("0.8", "80%").replace("0.2", "20 %"),
        CLEAN.replace("256000000", "256 MB"),
        CLEAN.replace("null", ".inf"),
        CLEAN.replace("sample: row", "<<: [{sample: row, limit: 5}, {sample: file}]"),
        CLEAN.replace("256000000", "0.256gb"),
        CLEAN.replace('{x: "1:3"}', "\n      x: 1:3"),
        CLEAN.replace("{train: 0.8, test: 0.2}", "train=0.8, test=0.2"),
    ],
)
def test_equivalent_yaml_spellings_build_same_recipe(tmp_path, typed):
    assert describe_recipe(load_text(tmp_path, typed)) == describe_recipe(
        load_text(tmp_path, CLEAN)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "input: a\nsampel: row",
            "line 2: sampel: there is no key 'sampel'. Did you mean 'sample'?",
        ),
        (
            "compression: gzp",
            "line 1: compression: expected 'gzip' or 'none', found 'gzp'. Did you mean 'gzip'?",
        ),
        (
            "steps:\n  - finite: x\n  - cats: {x: uint8}",
            "line 3: steps: 'cats' is not a step. Did you mean 'cast'?",
        ),
        ("steps:\n  - cast: {x: flaot}", "line 2: steps: cast of 'x' got 'flaot'"),
        ("steps:\n  - cast: {x: f16}", "expected a numeric dtype"),
        ("steps:\n  - in_range: {x: [nan, null]}", "expected two numbers"),
        ("steps: finite", "line 1: steps"),
        ("input:\xa0a\nsample: row", "Line 1 has a non-breaking space"),
        ("features:\n  a: a\n  b:", "line 3: features.b: expected a name, or lines"),
        ("features:\n  a: {pth: a}", "line 2: features.a.pth: there is no key 'pth'. Did you mean"),
        ("<<: 1", "line 1: <<: expected a mapping"),
        ("steps:\n  - python: os.system", "YAML runs no code"),
        ("input: !!python/object/apply:os.system [ls]", "tags such as"),
        ("split: {train: 0.8, test: 0.3}", "add up to 1.1"),
        ("limit: 1\nlimit: 2", "line 2: limit: this key is given twice"),
        ("input: *.h5", "line 1"),
        ("num_shards: 2\nshard_size: 1GB", "only one of num_shards and shard_size"),
        (
            "normalize:\n  x: {axes: 1}",
            "line 2: normalize.x.axes: there is no key 'axes'. Did you mean 'axis'?",
        ),
        ("name_template: ../{index}", "name_template"),
        ("name_template: '{index.__class__}'", "is not one of"),
        ("name_template: a-{index}\nsplit: a=.5,b=.5", "{split}"),
        ("name_template: a-{index}-of-{count}\nappend: true", "{count}"),
        ("name_template: '{index:{width}}'", "no field inside it"),
        ("name_template: '{index}.gz'\ncompression: none", "ends in .gz"),
        ("split: train=80,test=20", "a percentage such as 80%"),
        ("keep_splits: a,b\nsplit: a=1", "only one of split and keep_splits"),
        ("keep_splits: a,b\ngroup_by: file", "takes no group_by"),
        ("split: {../a: 1}", "line 1: split"),
        ("max_invalid: 0.5", "a number of samples, or a percentage"),
        ("a: &a [*a]", "the limit"),
        ("a:\n" + "- " * 5000, "32 levels, the limit"),
        ("#" * 2_000_000, "the limit is 1,000,000"),
        ("- a", "key: value"),
    ],
    ids=lambda value: value[:30],
)
def test_yaml_errors_include_location(tmp_path, text, message):
    with pytest.raises(sm.UsageError, match=re.escape(message)):
        load_text(tmp_path, text)


def test_python_recipe_errors_include_location(tmp_path):
    with pytest.raises(sm.UsageError, match=r"r.py, line 2: NameError"):
        load_text(tmp_path, "import shardmill\nrecipe = Recipe()", "r.py")
    with pytest.raises(
        sm.UsageError, match=r"r.py.*inptu: there is no key 'inptu'. Did you mean 'input'"
    ):
        load_text(tmp_path, "import shardmill\nrecipe = shardmill.Recipe(inptu='a')", "r.py")
    with pytest.raises(sm.UsageError, match="must set a variable"):
        load_text(tmp_path, "", "r.py")


def test_flags_override_a_recipe(tmp_path):
    recipe = apply_flags(load_text(tmp_path, CLEAN), {"num_shards": "3", "normalize": ["x:0", "y"]})
    assert (recipe.num_shards, recipe.shard_size, recipe.limit, len(recipe.steps)) == (
        3,
        None,
        1000,
        5,
    )
    assert {name: normalization.axis for name, normalization in recipe.normalize.items()} == {
        "x": (0,),
        "y": (),
    }
    with pytest.raises(sm.UsageError, match=r"--workers: .*found 'two'"):
        apply_flags(recipe, {"workers": "two"})


def test_digest_covers_code_and_referenced_values():
    def compute_digest(source):
        names = {"np": np}
        exec(source, names)
        return compute_code_digest(sm.Map(names["f"]))

    source = "LIMIT = np.array([3])\ndef g(x): return x > LIMIT\ndef f(s, k=1): return g(s) + k"
    changes = [("[3]", "[4]"), (">", "<"), ("k=1", "k=2"), ("+ k", "- k")]
    digests = [
        compute_digest(source),
        *(compute_digest(source.replace(*change)) for change in changes),
    ]
    assert len(set(digests)) == len(digests)
    assert compute_digest("# A comment moves the lines.\n" + source) == digests[0]


@pytest.mark.parametrize(
    "source", ["import outer\ndef f(s): return outer.K", "def f(s):\n import outer"]
)
def test_digest_covers_transitive_user_imports(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "outer", raising=False)
    (tmp_path / "outer.py").write_text("import numpy\nfrom inner import K")
    digests = set()
    for value in (1, 1, 1000):
        (tmp_path / "inner.py").write_text(f"K = {value}")
        names = {}
        exec(source, names)
        digests.add(compute_code_digest(names["f"]))
    assert len(digests) == 2
    for name in ("outer", "inner"):
        sys.modules.pop(name, None)


def test_shuffle_accepts_booleans():
    assert [sm.Recipe(shuffle=value).shuffle for value in (False, "no", True, 0, "7")] == [
        None,
        None,
        0,
        0,
        7,
    ]


def test_slice_rejects_index_list():
    with pytest.raises(ValueError, match="numbers and ranges"):
        sm.Slice("x", "[[0,2]]")


def test_unknown_override_suggests_key():
    with pytest.raises(sm.UsageError, match="Did you mean 'num_shards'"):
        sm.convert(sm.Recipe(), num_shard=2)


def test_digest_accepts_unbound_closure_variable():
    def make_closure(scale):
        if scale:
            factor = scale
        return lambda x: x * factor if scale else x

    assert (
        compute_code_digest(make_closure(0))
        == compute_code_digest(make_closure(0))
        != compute_code_digest(make_closure(2))
    )


def test_yaml_anchors_merge_into_features(tmp_path):
    text = "features:\n  a: &render {file: r.h5, path: a}\n  b: {<<: *render, path: b}"
    origin = load_text(tmp_path, text).features["b"]
    assert (origin.file, origin.path) == ("r.h5", "b")


@pytest.mark.parametrize("through", ["", "relay"])
def test_shadowed_sibling_module_raises(tmp_path, monkeypatch, through):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    name = f"limits{through}"
    for limit in "12":
        (directory := tmp_path / limit).mkdir()
        (directory / f"{name}.py").write_text(f"LIMIT = {limit}")
        (directory / f"relay{limit}.py").write_text(f"from {name} import LIMIT")
        start = f"from {through + limit if through else name} import LIMIT"
        (directory / "r.py").write_text(
            f"{start}\nimport shardmill\nrecipe = shardmill.Recipe(limit=LIMIT)"
        )
    for _ in range(2):
        assert load_recipe(str(tmp_path / "1/r.py")).limit == 1
    with pytest.raises(sm.UsageError, match=rf"needs .*2/{name}.py, but .* gives .*1/{name}.py"):
        load_recipe(str(tmp_path / "2/r.py"))


def test_recipe_in_clone_imports_installed_package(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "shardmill").mkdir()
    (tmp_path / "shardmill/__init__.py").touch()
    (tmp_path / "r.py").write_text("import shardmill\nrecipe = shardmill.Recipe(limit=3)")
    assert load_recipe(str(tmp_path / "r.py")).limit == 3
