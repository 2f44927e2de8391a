"""Trying fixes, the start-up hook, and the shells."""

import asyncio
import os
import shutil
import sys

import pytest
from harness import ALL_REDUCE_JOB, NO_LIBUV, TORCHRUN, doctor, execute, posix_only, sabotaged_python

from diagdist.fixes import culprits
from diagdist.fixes.applying import HOOKS
from diagdist.model.report import Environment, Fix, Report, Result
from diagdist.report import shells
from diagdist.report.findings import best_fixes


@posix_only
@pytest.mark.torch
@pytest.mark.variant
def test_the_hook_fixes_what_use_libuv_does_not(tmp_path):
    python, out = sabotaged_python(tmp_path, NO_LIBUV), tmp_path / "it's a $folder"
    run = doctor("--python", python, "--only=rendezvous.env,launch.static", "--out", out, "--timeout=60")
    assert run.roots == [("fail", "libuv-not-built")]
    tried = {
        check: {fix["hook"] or fix["text"]: fix["verified"] for fix in result["fixes"]}
        for check, result in run.results.items()
    }
    assert (tried["rendezvous.env"]["USE_LIBUV=0"], tried["launch.static"]["USE_LIBUV=0"]) == (True, False)
    assert tried["launch.static"]["no-libuv"] is True
    assert "USE_LIBUV" not in (out / "fixes/apply.sh").read_text()  # the hook alone is enough
    (tmp_path / "job.py").write_text(ALL_REDUCE_JOB)
    load = run.err.rpartition("in sh: ")[2]
    job = execute(python, *TORCHRUN, tmp_path / "job.py", shell=load, leaves_files=True)
    assert job.out.count("total=2") == 2


@pytest.mark.torch
def test_the_hook_turns_libuv_off_and_keeps_another_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("VALUE = 7")
    code = (
        "import sitecustomize, torch.distributed as d;"
        "print(sitecustomize.VALUE, d.TCPStore('127.0.0.1', 0, 1, True, use_libuv=True).libuvBackend)"
    )
    path = os.pathsep.join([str(HOOKS["no-libuv"]), str(tmp_path)])
    assert execute(sys.executable, "-c", code, variables={"PYTHONPATH": path}).out == "7 False\n"


def test_the_hook_imports_nothing_without_torch():
    def modules(path):
        return set(
            execute(
                sys.executable, "-c", "import sys; print(*sys.modules)", variables={"PYTHONPATH": path}
            ).out.split()
        )

    assert modules(HOOKS["no-libuv"]) - modules("") <= {"sitecustomize"}


@posix_only
@pytest.mark.parametrize("flags", [[], ["--try-nccl-transports"]])
@pytest.mark.torch
def test_nccl_transports_are_changed_only_on_request(flags, tmp_path):
    error = "Error while creating shared memory segment"
    python = sabotaged_python(tmp_path, f"assert os.environ.get('NCCL_SHM_DISABLE'), {error!r}")
    fixes = doctor("--python", python, "--only=install.torch", *flags).results["install.torch"]["fixes"]
    assert {fix["text"]: fix["verified"] for fix in fixes}["NCCL_SHM_DISABLE=1"] is (True if flags else None)


@pytest.mark.parametrize("guilty", [{"C"}, {"A", "F"}, set()])
def test_elimination_finds_the_fewest_variables(guilty):
    async def passes_without(names):
        return bool(guilty) and guilty <= set(names)

    assert set(asyncio.run(culprits.find(list("ABCDEF"), passes_without))) == guilty


def test_the_best_set_has_no_spare_conflicting_or_hollow_fix():
    def fix(name, value, verified=True):
        return Fix(f"{name}={value}", verified, {name: value})

    results = (
        Result(id="a.one", status="fail", summary="", fixes=(fix("X", "1"), fix("Y", "1"))),
        Result(id="a.two", status="fail", summary="", fixes=(fix("Y", "1"),), due_to="a.one"),
        Result(id="b.one", status="fail", summary="", fixes=(fix("Y", "2"), fix("Z", "1"))),
        Result(id="host.one", status="fail", summary="", fixes=(fix("W", "1"),)),
        Result(id="c.one", status="fail", summary="", fixes=(fix("W", "1", False),), due_to="host.one"),
    )
    assert [
        fix.text
        for fix in best_fixes(Report(schema=1, environment=Environment("", "", None), results=results))
    ] == ["Y=1", "Z=1"]


@posix_only
def test_a_hostile_value_stays_a_value_in_the_shell():
    value = "a'; echo $(id) `id` \"%PATH%"
    fix = Fix("", variables={"GOOD": value, "BAD; echo x": "1"})
    assert execute("sh", "-c", shells.to_paste(fix, shells.POSIX) + '; printf %s "$GOOD"').out == value
    assert shells.to_paste(fix, shells.POWERSHELL) == "$env:GOOD = '" + value.replace("'", "''") + "'"
    assert shells.to_paste(fix, shells.CMD) == "rem Set GOOD by hand"


@pytest.mark.skipif(not shutil.which("pwsh"), reason="needs pwsh")
def test_pwsh_loads_the_fixes_without_running_a_script(tmp_path):
    folder = tmp_path / "it's [here] \u00e9"
    folder.mkdir()
    fixes = [Fix("", variables={"USE_LIBUV": "0"}), Fix("", hook="no-libuv")]
    (folder / "apply.ps1").write_text(shells.script(fixes, shells.POWERSHELL, str(folder)), encoding="utf-8")
    line = shells.POWERSHELL.load(str(folder / "apply.ps1"))
    command = f"{line}; $env:USE_LIBUV; Test-Path -LiteralPath $env:PYTHONPATH"
    restricted = ("pwsh", "-NoProfile", "-ExecutionPolicy", "Restricted", "-Command", command)
    run = execute(*restricted, variables={"PYTHONPATH": ""}, leaves_files=True)
    assert run.out.split() == ["0", "True"], run.err
