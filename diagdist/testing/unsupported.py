"""The plugin on a pytest that is too old for it. Only a test that uses it hears of that."""

from __future__ import annotations

import pytest

from diagdist.testing import markers
from diagdist.testing.plugin import MIN_PYTEST


def pytest_configure(config: pytest.Config) -> None:
    markers.register(config)


def pytest_runtest_setup(item: pytest.Item) -> None:
    if markers.has_any(item):
        message = f"diagdist's markers need pytest {MIN_PYTEST} or later, and this is {pytest.__version__}"
        pytest.fail(message, pytrace=False)
