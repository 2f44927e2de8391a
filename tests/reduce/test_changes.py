"""What may be cut from a program, what must never be in one, and what counts as the same failure."""

from dataclasses import replace

import pytest

from diagdist.reduce import script, tree, unused
from diagdist.reduce.failure import Failure, Outcome
from diagdist.reduce.launch import Launch
from diagdist.report.redaction import secret_hider


@pytest.mark.parametrize(
    ("source", "left"),
    [
        ("import a, b\nx = a.f()\ny = g(x)\ny = 1\nrun(y)", "y = 1\nrun(y)"),
        ("n = 0\nfor _ in it:\n    run(n)\n    n += 1", None),
        ("x = 1\nfor layer in layers:\n    x = layer(x)\nrun()", "run()"),
        ("size = 3\n\ndef f():\n    return size\nrun(f)", None),
        ("def f():\n    return f()\nrun()", "run()"),
        (
            "class A(B):\n\n    def hook(self):\n        self.unread = 1\n        run(self.read)\nrun(A)",
            "class A(B):\n\n    def hook(self):\n        run(self.read)\nrun(A)",
        ),
    ],
)
def test_what_nothing_uses_goes(source, left):
    source = source.replace("import a, b", "import a\nimport b")
    assert tree.unparse(unused.without(tree.parse(source), kept=())) == (left or source)


def test_a_name_or_an_attribute_that_has_gone_is_seen_without_a_trial():
    assert unused.undefined("def f(self):\n    self.a = y = 1\n    return self.a, self.b, x, y, len") == {
        ".b",
        "x",
    }


@pytest.mark.parametrize(
    ("source", "confined"),
    [
        ("rmtree('/data/runs')", "rmtree('./data/runs')"),
        ("rmtree('/home/ana/runs')", "rmtree('./home/runs')"),
        ("save('~/x', '../../y', '..')", "save('./x', 'up/up/y', 'up')"),
        ("save(f'/scratch/{n}/last', out + '/../a')", "save(f'./scratch/{n}/last', out + '/up/a')"),
        ("open('/dev/null', name.split('/'), 'wait...')", None),
    ],
)
def test_no_path_leads_out_of_the_scripts_folder(source, confined):
    assert tree.unparse(script.with_own_paths(tree.parse(source))) == (confined or source)


def test_the_script_takes_no_variable_from_its_readers_machine():
    launch = Launch(
        script="a.py", variables={"OUT_DIR": "/runs", "RANK": "0", "NCCL_DEBUG": "INFO", "OTHER": "1"}
    )
    source = "run(os.environ['OUT_DIR'], os.getenv('SCRATCH', 'x'), os.environ.get('NO'), os.environ['RANK'])"
    lines = tree.unparse(launch.written_into(tree.parse(source))).splitlines()
    assert lines[1:] == [
        "os.environ['NCCL_DEBUG'] = 'INFO'",
        "os.environ['OUT_DIR'] = '/runs'",
        "run('/runs', 'x', None, os.environ['RANK'])",
    ]


def test_secrets_are_hidden_and_code_is_not(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "plain words here")
    source = (
        "db_password = 'hunter-two'\nos.environ['MY_TOKEN'] = 'abc123xyz'\nlog('plain words here')\n"
        "if a:\n    login(api_key='k3y-of-mine')\nkey = self.key(token)\nx = batch['input_ids']"
    )
    hidden = tree.unparse(script.without_secrets(tree.parse(source), secret_hider()))
    assert hidden.count("'REDACTED'") == 4
    assert hidden.endswith("key = self.key(token)\nx = batch['input_ids']") and "'MY_TOKEN'" in hidden


RAISES, WAITS = Outcome("raised", "ValueError: 3 rows", 7), Outcome("waiting", "barrier", 9)
ORIGINAL = Failure("worker-exception", (WAITS, RAISES, WAITS), frozenset({1}))


@pytest.mark.parametrize(
    ("changes", "is_alike"),
    [
        ({}, True),
        ({"outcomes": (WAITS, RAISES)}, True),
        (
            {"outcomes": (WAITS, replace(RAISES, values="tensor(1.)"), WAITS)},
            True,
        ),  # they varied in the original
        ({"outcomes": (RAISES, RAISES)}, False),
        ({"outcomes": (RAISES, WAITS, WAITS)}, False),
        ({"outcomes": (WAITS, replace(RAISES, message="ValueError: 4 rows"), WAITS)}, False),
        ({"outcomes": (WAITS, replace(RAISES, line=8), WAITS)}, False),
        ({"outcomes": (WAITS, RAISES, Outcome("finished"))}, False),
        ({"cause": "rank-stalled"}, False),
    ],
)
def test_the_same_failure(changes, is_alike):
    assert replace(ORIGINAL, **changes).is_like(ORIGINAL) == is_alike
