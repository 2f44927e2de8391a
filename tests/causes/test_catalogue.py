"""The catalogue refuses an entry that would not work. test_explain.py runs the entries' examples."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from diagdist.causes import catalogue, literals, matching
from diagdist.causes.loading import CatalogueError, load
from diagdist.probes import CHECKS

ENTRY = """\
- id: out-of-paper
  title: The disk is full
  explanation: Nothing more can be written.
  action: fix-environment
  signatures: [No space left]
  examples: ["OSError: No space left on device"]
  fixes: [{text: Free some space.}]
"""


def test_a_good_entry_loads():
    [entry] = load({"mine.yaml": ENTRY}).values()
    assert (entry.id, entry.action, entry.fixes("any")[0].id) == (
        "out-of-paper",
        "fix-environment",
        "out-of-paper.1",
    )


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ENTRY.replace("signatures", "signature"), "did you mean signatures?"),
        (ENTRY.replace("{text", "{txt"), "out-of-paper: fixes: unknown key 'txt'"),
        (ENTRY * 2, "out-of-paper is taken"),
        (ENTRY + "  title: Again\n", "title is repeated"),
        (ENTRY.replace("fix-environment", "reboot"), "use one of fix-code"),
        (ENTRY.replace("[No space left]", "No space left"), "signatures must be a list"),
        (ENTRY.replace("[No space left]", "[a: b]"), "put quotes"),
        (ENTRY.replace("[No space left]", "[No space (left]"), "not a regular expression"),
        (ENTRY.replace("[No space left]", "['(?i)No space left']"), "ignores case"),
        (ENTRY.replace("[No space left]", "['No.*']"), "literal characters"),
        (ENTRY.replace("[No space left]", "[No space left, Quota exceeded]"), "no line under examples"),
        (ENTRY + "  maybe: [{cause: out-of-pape}]\n", "did you mean out-of-paper?"),
        (ENTRY + "  refines: out-of-paper\n", "go together"),
        (ENTRY.replace("  title: The disk is full\n", ""), "title is missing"),
        ("id: out-of-paper", "not a list"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_bad_entry_is_refused(text, words):
    with pytest.raises(CatalogueError) as refusal:
        load({"mine.yaml": text})
    assert words in str(refusal.value)


def test_a_fix_points_only_to_checks_that_exist():
    named = {candidate.instead for entry in catalogue().values() for candidate in entry.candidates}
    assert named - {None} <= set(CHECKS)


def test_source_code_in_a_traceback_is_no_evidence():
    traceback = '  File "a.py", line 1, in f\n    check("Too many open files")\nKeyError: 1\n'
    assert matching.definite_cause(traceback) is None
    assert matching.definite_cause(traceback + "OSError: Too many open files") == "fd-limit"


def test_under_run_nothing_advises_rerunning_under_run():
    for entry in catalogue().values():
        advice = [entry.check, *(fix.text for fix in entry.fixes("job.any") or entry.fixes("launch.static"))]
        assert not [text for text in advice if "`diagdist run" in text], entry.id


@given(
    st.lists(
        st.text("ab1 2\n", min_size=1, max_size=4).filter(lambda text: "\n" not in text[:-1]), max_size=5
    ),
    st.text("ab12 \n"),
)
@settings(derandomize=True, deadline=None)
def test_the_search_by_shapes_finds_what_a_plain_one_does(texts, log):
    search = literals.LiteralSearch(texts)
    assert search.numbers_in(log) == [number for number, text in enumerate(texts) if text in log]
    plain = [found.start() for text in texts for found in re.finditer(text, log)]
    assert search.positions_in(log.encode()) == sorted(plain)
