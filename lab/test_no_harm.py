"""Hundreds of jobs, each alone and under `diagdist run`, on every Python."""

import concurrent.futures
import sys

import pytest
from comparison import Case, cases, difference
from environments import programs

PYTHONS = {name: f"python={name}" for name in ("3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14", "3.15")}
PYTHONS["3.14t"] = "python-freethreading=3.14"
COUNT, SEED = 540, 1
ON_REAL_TORCH = [
    Case(kind, *event, is_real=True)
    for kind in ("compiles", "collects", "pools")
    for event in (("nothing",), ("SIGINT", "the group"), ("SIGTERM", "the first"), ("full disk",))
]


def differences(chosen, python, folder):
    def compare(numbered):
        (place := folder / str(numbered[0])).mkdir()
        return difference(numbered[1], python, place)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:  # the jobs mostly wait
        found = zip(chosen, pool.map(compare, enumerate(chosen)), strict=True)
        return "".join(f"\n{case!r}\n{what}" for case, what in found if what)


@pytest.mark.parametrize("name", PYTHONS)
def test_on_the_stub(name, tmp_path):
    chosen = list(cases(COUNT, SEED))[list(PYTHONS).index(name) :: len(PYTHONS)]
    assert differences(chosen, programs(f"python-{name}", PYTHONS[name]) / "python", tmp_path) == ""


def test_on_real_torch(tmp_path):
    assert differences(ON_REAL_TORCH, sys.executable, tmp_path) == ""
