"""`diagdist bisect`, on stub wheels from an index on loopback. The lab has real ones."""

import asyncio
import math
import signal
import socket
import subprocess
import sys

import pytest
from harness import DIAGDIST, PATIENCE, QUICK_VENV, Tracked, diagdist, posix_only, wait_until
from servers import add_wheel, only_from, serving_folder, write_pages

from diagdist.bisection import search, trials

pytestmark = posix_only
VERSIONS = ["3.0.0", "3.1.0", "3.2.0", "3.3.0", "3.4.0.dev20260101", "3.4.0.dev20260102", "3.4.0", "3.5.0"]


@pytest.mark.parametrize("count", [2, 3, 30, 1000])
def test_n_releases_take_about_log2_n_trials(count):
    for first_bad in {1, count // 2 or 1, count - 1}:
        tried = []

        async def test(release, _, tried=tried, first_bad=first_bad):
            tried.append(release)
            return "bad" if release >= first_bad else "good"

        bounds = asyncio.run(search.narrow(range(count), "good", test))
        assert (bounds.older, bounds.newer) == (first_bad - 1, first_bad)
        assert len(tried) <= math.ceil(math.log2(count))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its environments are shared between the tests. 3.1.0 has no wheel for this Python."""
    folder = tmp_path_factory.mktemp("project")
    for number, version in enumerate(VERSIONS):
        tag = "cp38-cp38-win_amd64" if version == "3.1.0" else "py3-none-any"
        add_wheel(folder / "index", "torch", version, tag, code=f"number = {number}")
    add_wheel(folder / "index", "torch", "3.4.1", requires="missing-package")
    add_wheel(folder / "index", "numpy", "99.0")
    write_pages(folder / "index")
    with serving_folder(folder / "index") as url:
        variables = {"DIAGDIST_TORCH_SOURCE": url, **only_from(url), **QUICK_VENV}
        yield folder, variables


def bisect(project, good, bad, code, *flags, **variables):
    command = ("--", "python", "-c", f"import os, sys, time; from torch import number; {code}")
    arguments = ("bisect", "--good", good, "--bad", bad, "--format=json", *flags, *command)
    return diagdist(*arguments, cwd=project[0], variables=project[1] | variables)


def first(run):
    return run.report["results"][0]


@pytest.mark.torch
@pytest.mark.variant
def test_searches_in_one_project(project):
    run = bisect(project, "3.0", "3.5.0", "assert number < 5, 'the default has changed'", "--out=out")
    boundary, nightlies, failure = run.report["results"]
    assert (run.code, boundary["summary"]) == (
        1,
        "torch 3.3.0 is the last good release, and 3.4.0 is the first bad one",
    )
    assert (
        "dev20260101 is the last good build, and 3.4.0.dev20260102 is the first bad" in nightlies["summary"]
    )
    assert "the default has changed" in failure["summary"]
    assert "compare/v3.3.0...v3.4.0" in (project[0] / "out/report.md").read_text()
    assert "An environment takes" in run.err

    fixed = bisect(project, "3.4.0", "3.0.0", "sys.exit({2: 125, 0: 1}.get(number, 0))")
    assert "3.0.0 is the last bad release, and 3.3.0 is the first good one" in first(fixed)["summary"]
    assert "3.2.0 (the command exited with code 125)" in first(fixed)["details"]["skipped"]

    assert bisect(project, "3.3.0", "3.4.0", "pass").err.endswith(
        "both ends pass, so there is nothing to search for\n"
    )
    assert "is bad too" in bisect(project, "3.3.0", "3.4.0", "1 / 0").err

    elsewhere = ("bisect", "--good=3.3.0", "--bad=3.4.0", "--", sys.executable, "-c", "")
    assert "would test another torch" in diagdist(*elsewhere, cwd=project[0], variables=project[1]).err

    flaky = bisect(
        project, "3.3.0", "3.4.0", "number < 6 or os.path.exists('once') or sys.exit(bool(open('once', 'w')))"
    )
    assert (first(flaky)["status"], "flaky" in first(flaky)["summary"], flaky.code) == ("warn", True, 1)


@pytest.mark.torch
def test_a_hang_is_bad_and_what_cannot_be_installed_is_skipped_and_discarded(project, tmp_path):
    elsewhere = tmp_path, project[1]
    run = bisect(elsewhere, "3.4.0", "3.5.0", "time.sleep(9999 * (number == 7))", "--timeout=8", "--discard")
    assert first(run)["summary"].endswith("The change may be in any that was skipped: 3.4.1")
    assert "could not be installed" in first(run)["details"]["skipped"]
    assert "was stopped after 8 s" in run.results["matrix.test"]["summary"]
    assert "<module>" in run.results["matrix.test"]["summary"]
    assert list((tmp_path / ".nox/.cache/diagdist").iterdir()) == []


@pytest.mark.torch
def test_a_release_that_fails_otherwise_or_skips_the_test_is_untested(project):
    (project[0] / "test_it.py").write_text(
        "import unittest\nfrom torch import number\nclass Tests(unittest.TestCase):\n"
        "    def test_other(self): pass\n    def test_load(self):\n"
        "        if number == 2: self.skipTest('no loader')\n"
        "        if number == 3: import absent\n"
        "        assert number < 6, f'version {number} is too new'\n"
    )
    flags = ("bisect", "--bad=3.4.0", "--format=json")
    command = ("--", "python", "-m", "unittest", "test_it")
    run = diagdist(*flags, "--good=3.0.0", *command, cwd=project[0], variables=project[1])
    assert first(run)["summary"].startswith(
        "torch 3.0.0 is the last good release, and 3.4.0 is the first bad"
    )
    skipped = first(run)["details"]["skipped"]
    assert "test_load was skipped: no loader" in skipped and "3.3.0 (it fails for another reason" in skipped
    run = diagdist(*flags, "--good=3.2.0", *command, cwd=project[0], variables=project[1])
    assert "--good 3.2.0 cannot be tested" in run.err


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("RuntimeError: size 3 of /a/b is wrong", "RuntimeError: the size 4 of /c/d is wrong here", True),
        ("assert 1 == 2", "assert [3] == [4, 5]", True),
        ("RuntimeError: size 3 is wrong", "RuntimeError: Connection closed by peer", False),
        ("ValueError: bad", "ImportError: bad", False),
        ("exited with code 1", "exited with code 2", False),
        ("was killed by SIGSEGV", "was killed by SIGKILL", False),
        ("hung", "exited with code 1", False),
    ],
)
def test_two_releases_fail_for_the_same_reason(one, other, is_same):
    trial = trials.Trial("bad", errors=(("", one),))
    assert trials.against(trial, [("", other)]).verdict == ("bad" if is_same else "skip")


@pytest.mark.torch
def test_it_goes_on_after_ctrl_c(project):
    folder, tracked = project[0], Tracked(project[1])
    code = (
        "print(number, file=open('ran', 'a')); time.sleep(9999 * (number == 2 and not os.path.exists('go')))"
    )
    code = f"import os, sys, time; from torch import number; {code}; sys.exit(number > 2)"
    command = [*DIAGDIST, "bisect", "--good=3.0.0", "--bad=3.3.0", "--", "python", "-c", code]
    with subprocess.Popen(command, cwd=folder, env=tracked.variables) as process:
        wait_until(lambda: (folder / "ran").exists() and "2" in (folder / "ran").read_text())
        process.send_signal(signal.SIGINT)
        assert process.wait(PATIENCE) == 130
    tracked.assert_clean()
    (folder / "go").touch()
    run = diagdist(*command[len(DIAGDIST) :], cwd=folder, variables=project[1])
    assert "torch 3.2.0 is the last good release" in run.out
    assert (folder / "ran").read_text().split() == ["0", "3", "2", "2", "2", "3"]


def test_bad_questions_are_refused(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert bisect(project, "3.0", "3.5", "", DIAGDIST_TORCH_SOURCE=nowhere).refused("cannot be reached")
    assert bisect(project, "3.0", "9.9", "").refused("no such torch", "3.0.0 to 3.5.0")
    no_wheel = "no wheel for Python {}.{}".format(*sys.version_info)
    assert bisect(project, "3.1", "3.5", "").refused(no_wheel)
    assert bisect(project, "3.5", "2.6", "", DIAGDIST_TORCH_SOURCE="pypi").refused("--bad 2.6", no_wheel)
    assert diagdist("bisect", "--good=2.5", "--bad=2.6").refused("--check ID")
    assert diagdist("bisect", "--good=2.5", "--bad=2.6", "--check=launch.statik").refused("launch.static")
