"""A project that has been gathered into one file computes what it did before."""

import json
import sys

import pytest
from harness import execute

from diagdist.reduce import tree
from diagdist.reduce.gather import MAIN, Project
from diagdist.reduce.runs import Unfit

PROJECTS = {
    "the same name in two modules": {
        "main.py": "import a, b\nfrom a import build as first\nprint(first(), b.build(), a.SIZE)",
        "a.py": "SIZE = 1\ndef build():\n    return SIZE",
        "b.py": "SIZE = 2\ndef build():\n    return [SIZE for SIZE in (5,)] + [SIZE]",
    },
    "packages, relative imports and a star": {
        "main.py": "import pkg.deep.leaf\nfrom pkg import *\nprint(pkg.deep.leaf.value(), Thing().name, __name__)",
        "pkg/__init__.py": "from .things import *",
        "pkg/things.py": "class Thing:\n    name = __name__\nif __name__ == '__main__':\n    print('no')",
        "pkg/deep/leaf.py": "from ..things import Thing as T\ndef value():\n    return T.name",
    },
    "a local with the name of a module's setting": {
        "main.py": "import config\ndef main(depth=config.depth):\n    rate = config.rate\n    config.depth += 1\n"
        "    return rate, depth, config.depth\nprint(main())",
        "config.py": "rate, depth = 0.5, 3",
    },
    "a builtin that one module hides": {
        "main.py": "from ops import max as larger\ncompile = 1\nprint(larger(1), max(1, 2), globals()['compile'])",
        "ops.py": "def max(x):\n    return -x",
    },
    "libraries under one name": {
        "main.py": "import a\nfrom os.path import join\nprint(join('x', 'y'), a.words())",
        "a.py": "from shlex import join\nimport json as os\ndef words():\n    return join(['a b']), os.dumps(1)",
    },
    "a circle, and a global": {
        "main.py": "import a\ncount = 10\nprint(a.call(), a.count, count)",
        "a.py": "count = 0\ndef call():\n    global count\n    from b import twice\n    count += 1\n    return twice()",
        "b.py": "from a import call\nimport a\ndef twice():\n    return 2 * a.count",
    },
    "a module by its name": {
        "main.py": "import importlib, kinds\nprint(getattr(kinds, 'B' + 'ig'), importlib.import_module('la' + 'te').X)",
        "kinds.py": "Big = 7",
        "late.py": "X = 8",
    },
    "annotations that are never evaluated": {
        "main.py": "from a import Point\nprint(Point(1))",
        "a.py": "from __future__ import annotations\nimport dataclasses\n@dataclasses.dataclass\n"
        "class Point:\n    x: Missing\n    def to(self, other: Later) -> Point: ...",
    },
}


def project_of(folder, sources):
    files = {}
    for name, source in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(source if isinstance(source, bytes) else source.encode())
        parts = name.removesuffix(".py").removesuffix("/__init__").split("/")
        files[MAIN if name == "main.py" else ".".join(parts)] = str(folder / name)
        for end in range(1, len(parts)):
            files.setdefault(".".join(parts[:end]), str(folder.joinpath(*parts[:end], "__init__.py")))
    return Project(files, "")


@pytest.mark.parametrize("name", PROJECTS)
def test_it_prints_the_same_without_its_modules(name, tmp_path):
    source = "import argparse, sys\n" + tree.unparse(
        project_of(tmp_path / "project", PROJECTS[name]).gathered()
    )
    before = execute(sys.executable, "-B", "main.py", cwd=tmp_path / "project")
    after = execute(sys.executable, "-c", source, cwd=tmp_path)
    assert (before.code, after.err, after.out) == (0, "", before.out), source


@pytest.mark.parametrize("saved", [b"\xef\xbb\xbfx = '\xc3\xa9'\r\n", b"# coding: latin-1\nx = '\xe9'"])
def test_a_file_is_read_as_python_reads_it(saved, tmp_path):
    assert (
        json.dumps(tree.unparse(project_of(tmp_path, {"main.py": saved}).gathered())) == "\"x = '\\u00e9'\""
    )


def test_a_file_that_cannot_be_parsed_is_named(tmp_path):
    with pytest.raises(Unfit, match=r"main\.py cannot be read"):
        project_of(tmp_path, {"main.py": "def ("})
