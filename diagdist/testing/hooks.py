"""The hooks and fixtures, on a pytest that supports them. The machinery is imported only when a test needs it."""

import os
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any, Literal

import pytest

from diagdist.testing import markers, needs

ANSWERS = pytest.StashKey[Path]()  # where xdist's workers share what the doctor found


def _in_a_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin(markers.IN_A_RANK)


def pytest_configure(config: pytest.Config) -> None:
    markers.register(config)
    if (file := os.environ.get("DIAGDIST_DRIVER")) and not _in_a_rank(config):  # by `diagdist reduce`
        from diagdist.testing.driver import Describer

        config.pluginmanager.register(Describer(file))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if ANSWERS not in node.config.stash:
        node.config.stash[ANSWERS] = folder = Path(tempfile.mkdtemp(prefix="diagdist-"))
        node.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    node.workerinput["diagdist_answers"] = str(node.config.stash[ANSWERS])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name, values in markers.arguments(markers.of(metafunc.definition, "distributed")).items():
        if name in ("world_size", "backend") and isinstance(values, list | tuple | range):
            if name not in metafunc.fixturenames:
                metafunc.fixturenames.append(name)
            metafunc.parametrize(name, values)


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(
    config: pytest.Config, items: list[pytest.Item]
) -> Generator[None, None, None]:
    """A stand-in takes the test's place, so that this process sets up none of its fixtures."""
    yield
    for place, item in enumerate(() if _in_a_rank(config) else items):
        is_strict = config.getoption("diagdist_no_skips") and markers.has_any(item)
        if markers.of(item, "distributed") or (is_strict and needs.unmet(item)):
            from diagdist.testing.item import StandIn

            items[place] = StandIn.replacing(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    is_ours = markers.has_any(item) and not _in_a_rank(item.config) and not item.get_closest_marker("skip")
    if is_ours and not item.config.getoption("diagdist_no_skips") and (reason := needs.unmet(item)):
        item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    if hasattr(item, "stands_in_for"):
        vars(item)["next_item"] = nextitem


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> Generator[None, None, None]:
    """Shared ranks end with the last test, while a crash at their exit can still fail the run."""
    try:
        yield
    finally:
        if nextitem is None and (pools := item.config.pluginmanager.get_plugin("diagdist-pools")):
            pools.finish()


@pytest.hookimpl(optionalhook=True, tryfirst=True)
def pytest_timeout_set_timer(item: pytest.Item, settings: Any) -> bool | None:
    """pytest-timeout would show only this process's stack, so its limit is enforced with ours."""
    if hasattr(item, "stands_in_for"):
        vars(item)["outer_timeout"] = settings.timeout
    return True if hasattr(item, "stands_in_for") or _in_a_rank(item.config) else None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if hasattr(item, "stands_in_for") and isinstance(
        report.longrepr, tuple
    ):  # a skip is the test's, not ours
        report.longrepr = str(item.path), (item.reportinfo()[1] or 0) + 1, report.longrepr[2]
    return report


def _of_this_rank(name: str) -> str:
    if name not in os.environ or "DIAGDIST_TEST" not in os.environ:
        pytest.fail(
            "this fixture needs diagdist's @pytest.mark.distributed. If the project registers that marker too, "
            "set diagdist_markers = true",
            pytrace=False,
        )
    return os.environ[name]


@pytest.fixture(scope="session")
def rank() -> int:
    """This process's rank in a distributed test."""
    return int(_of_this_rank("DIAGDIST_RANK"))


@pytest.fixture(scope="session")
def world_size() -> int:
    """The number of ranks in a distributed test."""
    return int(_of_this_rank("DIAGDIST_WORLD_SIZE"))


@pytest.fixture(scope="session")
def backend() -> str:
    """The backend of a distributed test."""
    return _of_this_rank("DIAGDIST_BACKEND")


def _scope_of_a_test(fixture_name: str, config: pytest.Config) -> Literal["function", "session"]:
    return "function" if os.environ.get("DIAGDIST_REUSE") else "session"


@pytest.fixture(scope=_scope_of_a_test)
def shared_tmp_path() -> Path:
    """A new temporary folder that all ranks of a distributed test share."""
    return Path(_of_this_rank("DIAGDIST_SHARED"))
