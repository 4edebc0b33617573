"""Each case is a recipe's source. Its digest must follow `$`, and nothing else."""

import json
import os
import subprocess
import sys

import pytest

HEAD = """\
import abc, collections, copy, dataclasses, enum, functools, logging, re, threading, types, typing
import numpy as np, pydantic
"""
CASES = {
    "inherited": "class A:\n def __call__(self): return $\nclass B(A, abc.ABC): pass\nf = B()",
    "init": "class A:\n def __init__(self): self.k = $\nf = lambda: A().k",
    "getitem": "class A:\n def __getitem__(self, i): return $\na = A()\nf = lambda: a[0]",
    "metaclass": "class M(type): k = $\nclass A(metaclass=M): pass\nf = lambda: A.k",
    "factory": "d = collections.defaultdict(lambda: $)\nf = lambda: d.default_factory()",
    "alias": "a, b = lambda: 0, lambda: 1\nc = [a, b, [a, b][$ - 2]]\nf = lambda: c",
    "slots": "class A: __slots__ = ('k',)\na = A()\na.k = $\nf = lambda: a.k",
    **{
        kind: f"class A({kind}):\n def __call__(self): return $\nf = A(dict.fromkeys('abcd'))"
        for kind in ("dict", "list", "tuple", "set", "str")
    },
    "namedtuple": "class A(typing.NamedTuple):\n k: int = $\nf = lambda: A().k",
    "local class": "def f():\n class A:\n  k: int = $\n return A.k",
    "annotated": "class A(abc.ABC):\n k: int = $\nf = lambda: (A.k, A.__annotations__)",
    "typed dict": "class A(typing.TypedDict):\n k$: int\nf = lambda: A.__annotations__",
    "generic": "class A[T]:\n k: T = $\ntype B = A[int]\ndef f[T](a: B = 0) -> T: return A.k",
    "constant slice": "f = lambda: 'abcd'[1:$]",
    "cached": "class A:\n @functools.cached_property\n def k(self): return $\na = A()\nf = lambda: a.k",
    "lru": "@functools.lru_cache\ndef f(): return $",
    "dispatch": "g = functools.singledispatch(lambda x: 0)\n"
    "g.register(collections.abc.Sized, lambda x: $)\nf = lambda: g([])",
    "wraps": "@functools.wraps(np.mean)\ndef f(): return $",
    "partial": "f = functools.partial(max, 1, $)",
    "method": "f = types.MethodType(lambda self: $, 1)",
    "vectorize": "g = np.vectorize(lambda x: $, otypes=[int])\nf = lambda: g([1])",
    "ufunc": "g = np.frompyfunc(lambda x: $, 1, 1)\nf = lambda: g([1])",
    "enum": "class A(enum.Flag):\n X = 1\n Y = 2**$\nf = lambda: ~A.X | A.X",
    "dataclass": "@dataclasses.dataclass\nclass A:\n"
    " k: int = dataclasses.field(default_factory=lambda: $)\nf = lambda: repr(A())",
    "model": "class A(pydantic.BaseModel):\n k: int | None = $\ndef f(): A().k = 1",
    "validator": "class A(pydantic.BaseModel):\n k2: int = 0\n k3: int = 0\n"
    " @pydantic.field_validator('k$')\n def v(cls, k): return k\n"
    " @functools.cached_property\n def c(self): return 1\na = A(k2=1, k3=1)\nf = lambda: a.c",
    "regex": "r = re.compile('a' * 300 + '$')\nf = lambda: r.match('')",
    "masked": "a = np.ma.array([1, $], mask=[0, 1])\nf = lambda: a.data",
    "deque": "d = collections.deque([np.arange(2000) == 1000 + $])\nf = lambda: d",
    "generator": "r = np.random.default_rng($)\nf = lambda: copy.deepcopy(r).random()",
    "reseeded": "from random import random, seed\nfrom numpy.random import rand\n"
    "f = lambda: (seed($), random(), rand())",
    "setter": "class A: k = property(None, lambda self, k: $)\nf = lambda: A",
    "static": "class A: k = staticmethod(lambda: $)\nf = lambda: A",
    "attribute": "def f(): return f.k\nf.k = $",
    "argument": "def f(k$=0): return 0",
    "setting": "import beside\nbeside.k = $\nf = lambda: beside.k",
    "reached": "import beside\nbeside.k = $\nf = lambda: beside.get()",
    "cycle": "class A: k = $\nA.all = {A(), A(), 'a', 'b'}\nf = lambda: A",
    "chain": "a = $\nfor _ in range(2000): a = [a]\nf = lambda: a",
    "unpicklable": "a = threading.Lock(), logging.getLogger('a'), {1: $}.values()\n"
    "f = lambda: a[1].debug('')",
}
FRAMEWORKS = {
    "frame": "import pandas\na = pandas.DataFrame({'x': np.arange(999) == 500 + $, 'y': 'a'})\n"
    "f = lambda: (a.loc[3], a['x'], a.values)",
    "tensor": "import torch\na = torch.zeros(5000, dtype=torch.bfloat16)\na[2500] = $\nf = lambda: a + 1",
    "network": "import torch\ntorch.manual_seed($)\na = torch.nn.Linear(50, 50)\n"
    "f = lambda: a(torch.ones(50))",
}
DIGESTS = """
import json, pathlib, runpy, sys
from shardmill.recipe.code_digest import compute_code_digest as code_digest

def digests(source):
    path = pathlib.Path("recipe.py").resolve()
    path.write_text(source)
    f = runpy.run_path(str(path))["f"]
    before = code_digest(f)
    f()
    return [before, code_digest(f)]

cases = json.load(sys.stdin).items()
print(json.dumps({name: [digests(text.replace("$", k)) for k in "23"] for name, text in cases}))
"""


@pytest.mark.parametrize("cases", [CASES, pytest.param(FRAMEWORKS, marks=pytest.mark.slow)])
def test_digest_changes_only_with_code(tmp_path, cases):
    def compute_in_subprocess(seed):
        directory = tmp_path / str(seed)
        directory.mkdir()
        (directory / "beside.py").write_text("def get(): return k")
        sources = {name: "\n" * seed + HEAD + text for name, text in cases.items()}
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        command, stdin = [sys.executable, "-c", DIGESTS], json.dumps(sources).encode()
        return json.loads(subprocess.check_output(command, input=stdin, cwd=directory, env=env))

    digests = compute_in_subprocess(1)
    assert [name for name, (two, three) in digests.items() if two[0] == three[0]] == []
    assert [name for name, ((before, after), _) in digests.items() if before != after] == []
    assert compute_in_subprocess(2) == digests
