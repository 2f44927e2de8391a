import argparse
import re
import runpy

from harness import CHECKOUT

from diagdist.cli.app import build_parser

PAGES = [*CHECKOUT.glob("*.md"), *(CHECKOUT / "docs").glob("*.md")]


def test_the_generated_pages_are_current():
    for name, text in runpy.run_path(str(CHECKOUT / "docs/generate.py"))["pages"]().items():
        assert (CHECKOUT / "docs" / name).read_text(encoding="utf-8") == text, "run python docs/generate.py"


def test_every_link_leads_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_example_workflow_is_the_one_that_init_writes():
    template = CHECKOUT / "diagdist/matrix/templates/workflow.yml"
    assert (CHECKOUT / "example/.github/workflows/diagdist.yml").read_text() == template.read_text()


def test_every_flag_is_documented():
    manual = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    commands = [build_parser()]
    for command in commands:  # grows as it goes
        for action in command._actions:
            commands += action.choices.values() if isinstance(action, argparse._SubParsersAction) else []
    flags = {
        action.option_strings[0]
        for command in commands
        for action in command._actions
        if action.help != "==SUPPRESS=="
        if action.option_strings
    }
    assert not [flag for flag in flags - {"-h", "--version"} if flag not in manual]
