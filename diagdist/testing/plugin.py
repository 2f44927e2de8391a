"""The hooks and fixtures that every pytest run loads. The machinery is imported only when a test needs it."""

import os
import shutil
import tempfile
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from diagdist.testing import needs

ANSWERS = pytest.StashKey[Path]()  # where xdist's workers share what the doctor found
_MARKERS = (
    'distributed(world_size=2, backend="gloo", timeout=60): run the test on every rank, in new processes',
    "requires_gpus(n): skip unless there are n GPUs; by default, one for each rank",
    "requires_check(id): skip unless this check of `diagdist doctor` passes here",
)


def _in_a_rank(config: pytest.Config) -> bool:
    return config.pluginmanager.has_plugin("diagdist-rank")


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--diagdist-no-skips",
        action="store_true",
        help="fail a test whose GPUs, backend or check are missing",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in _MARKERS:
        config.addinivalue_line("markers", marker)


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node: Any) -> None:
    if ANSWERS not in node.config.stash:
        node.config.stash[ANSWERS] = folder = Path(tempfile.mkdtemp(prefix="diagdist-"))
        node.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    node.workerinput["diagdist_answers"] = str(node.config.stash[ANSWERS])


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    for name, values in needs.marked(metafunc.definition).items():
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
        is_strict = config.getoption("diagdist_no_skips") and needs.has_any(item)
        if item.get_closest_marker("distributed") or (is_strict and needs.unmet(item)):
            from diagdist.testing.item import StandIn

            items[place] = StandIn.replacing(item)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    is_ours = needs.has_any(item) and not _in_a_rank(item.config) and not item.get_closest_marker("skip")
    if is_ours and not item.config.getoption("diagdist_no_skips") and (reason := needs.unmet(item)):
        item.add_marker(pytest.mark.skip(reason=reason))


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
        pytest.fail("this fixture needs @pytest.mark.distributed", pytrace=False)
    return os.environ[name]


@pytest.fixture(scope="session")
def rank() -> int:
    """This process's rank in a distributed test."""
    return int(_of_this_rank("RANK"))


@pytest.fixture(scope="session")
def world_size() -> int:
    """The number of ranks in a distributed test."""
    return int(_of_this_rank("WORLD_SIZE"))


@pytest.fixture(scope="session")
def backend() -> str:
    """The backend of a distributed test."""
    return _of_this_rank("DIAGDIST_BACKEND")


@pytest.fixture(scope="session")
def shared_tmp_path() -> Path:
    """A new temporary folder that all ranks of a distributed test share."""
    return Path(_of_this_rank("DIAGDIST_SHARED"))
