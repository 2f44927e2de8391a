"""Real ranks of many small jobs, forked from one import of torch, and the verdict on what each has recorded."""

import json
import os
import sys
from dataclasses import replace

import pytest
from harness import CHECKOUT, execute, linux_only

from diagdist.agent.startup import STEPS_VARIABLE, Part
from diagdist.blame import verdicts
from diagdist.blame.evidence import Evidence
from diagdist.model.report import NodeView, RankState
from diagdist.observe import audits
from diagdist.processes import records
from diagdist.watch import exchange

pytestmark = [pytest.mark.torch, linux_only]

JOB = CHECKOUT / "tests/data/silent_job.py"
RIGHT = {  # what the result must say
    "batch_norm_frozen_layer_and_compression": "6 replicated parameters, 8 data-parallel inputs, 2 shuffled epochs",
    "accumulation_and_scaler": "4 replicated parameters",
    "zero": "4 replicated parameters",
    "local_sgd": "come together again",
    "experts": "4 replicated parameters",
    "two_optimizers_and_a_closure": "4 replicated parameters",
    "mask": "8 data-parallel inputs",
    "by_hand": "4 replicated parameters",
    "skipping_a_bad_batch": "over 7 steps",
    "checkpointed_and_compiled": "6 replicated parameters",
    "turns_as_root": "16 collectives",
    "join": "replicas under join()",
    "stages_of_one_shape_with_a_warm_up": "over 4 steps",
    "ensemble": "neither DDP nor a DTensor",
    "tensor_parallel": "1 replicated parameter, 16 tensor-parallel inputs",
    "hybrid": "4 replicated parameters, 8 data-parallel inputs",
}
WRONG = {  # the number of ranks, the cause, the culprits, and what the finding must say
    "bypass": (2, "replicas-diverged", (), "after step 0, first.weight and 3 more", "went around DDP"),
    "no_sync": (2, "replicas-diverged", (), "under no_sync()"),
    "no_ddp": (2, "replicas-diverged", (), "in no DDP"),
    "by_hand": (2, "replicas-diverged", (), "after step 0, last.bias came", "in no DDP"),
    "rate": (3, "replicas-diverged", (2,), "after step 4", "0.1 on ranks 0, 1 and 0.05 on rank 2"),
    "load": (3, "replicas-diverged", (2,), "before step 2, last.weight and 1 more", "a later load"),
    "unfrozen": (2, "replicas-diverged", (), "after step 3, first.weight", "unfrozen"),
    "skip": (2, "replicas-diverged", (), "after step 4", "the gradients differed"),
    "hybrid": (2, "replicas-diverged", (), "before step 0", "its own seed"),
    "batches": (2, "same-batches", (0, 1), "in all 16 forward passes", "DataLoader(rows"),
    "tensor_parallel": (2, "tensor-parallel-inputs-differ", (), "at step 0", "DataLoader(rows"),
    "epoch": (2, "sampler-epoch-not-set", (0, 1), "in all 2 epochs", "DataLoader(rows"),
    "nan_input": (3, "non-finite-origin", (2,), "at step 5", "in the model's input", "reached ranks 0, 1"),
    "nan_module": (2, "non-finite-origin", (1,), "at step 1", "forward pass of middle (Root)", "def forward"),
    "nan_gradient": (2, "non-finite-origin", (1,), "at step 3", "in the gradient of last."),
    "lines": (3, "collectives-crossed", (2,), "while rank 2 called all_reduce() at silent_job.py:"),
    "variables": (2, "collectives-crossed", (), "on `loss`", "on `accuracy`"),
    "skipped_step": (2, "replicas-diverged", (), "after step 2", "have skipped a step"),
    "keys": (2, "collectives-crossed", (), "name = 'accuracy'", "name = 'loss'"),
    "splits": (2, "collective-shape-mismatch", (1,), "rank 1 sent 4 elements to rank 0", "expected 8"),
}


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("audit")
    cases = [f"right_{name}:2" for name in RIGHT] + [f"wrong_{name}:{row[0]}" for name, row in WRONG.items()]
    variables = records.with_agent({STEPS_VARIABLE: "0"}, folder, [Part.CALLS, Part.FAILURES, Part.AUDIT])
    variables.update(OMP_NUM_THREADS="1", TORCHINDUCTOR_CACHE_DIR=os.fspath(folder))
    run = execute(sys.executable, JOB, folder, *cases, "wrong_nan_noticed_elsewhere:2", variables=variables)
    views = {}
    for case, codes in json.loads(run.out.splitlines()[-1]).items():
        assert not (case.startswith("right") and any(codes.values())), run.err
        found = [replace(audits.parse(folder / f"{pid}.audit"), rank=rank) for rank, pid in enumerate(codes)]
        views[case] = NodeView(host="a", world_size=len(found), audits=tuple(found))
    return views


def results_of(*views):
    return verdicts.of_audit(Evidence(nodes=views)).results


def problems_of(*views):
    return [(result.cause, result.culprits) for result in results_of(*views) if result.is_problem]


def test_a_correct_job_is_quiet_and_says_what_was_compared(seen):
    for name, words in RIGHT.items():
        results = results_of(seen[f"right_{name}"])
        said = " ".join(result.summary for result in results)
        assert results[0].status == "pass" and words in said and "diagdist's own" not in said, (name, said)


def test_a_wrong_job_gets_its_one_fault(seen):
    lines = JOB.read_text().splitlines()
    for name, (_, cause, culprits, *words) in WRONG.items():
        root = results_of(seen[f"wrong_{name}"])[0]
        said = f"{root.summary} {lines[root.site.line - 1] if root.site else ''}"
        assert problems_of(seen[f"wrong_{name}"]) == [(cause, culprits)], (name, said)
        assert all(word in said for word in words), (name, said)
        assert root.is_likely == (name in ("no_ddp", "by_hand"))


def test_the_verdict_is_the_same_through_the_store(seen):
    for view in seen.values():
        nodes = [replace(view, audits=view.audits[:1]), replace(view, audits=view.audits[1:])]
        sent = [exchange._decode(NodeView, exchange.encode(exchange.packed(node, []))) for node in nodes]
        assert results_of(*sent) == results_of(view)


def test_a_large_model_still_fits_through_the_store(seen):
    view = seen["wrong_bypass"]
    large = []
    for each in view.audits:
        samples = [replace(sample, after=sample.after + "00" * 50_000) for sample in each.samples]
        large.append(replace(each, samples=tuple(samples)))
    sent = exchange._decode(
        NodeView, exchange.encode(exchange.packed(replace(view, audits=tuple(large)), []))
    )
    assert "after step 0, a parameter came to differ" in results_of(sent)[0].summary


@pytest.mark.parametrize(
    ("error", "cause", "culprits"),
    [
        ("AssertionError: a gradient is not finite", "non-finite-origin", (1,)),
        ("KeyError: 'info'", "worker-exception", (0,)),
    ],
)
def test_a_failure_over_a_nan_is_laid_at_its_origin(seen, error, cause, culprits):
    failure = RankState(process="rank 0", rank=0, kind="raised", error=error)
    view = replace(seen["wrong_nan_noticed_elsewhere"], failures=(failure,))
    root = verdicts.of_ended_job(Evidence(nodes=(view,)), limit=10).results[0]
    assert (root.cause, root.culprits) == (cause, culprits)


def test_one_rank_or_no_step_is_no_pass(seen):
    view = seen["right_zero"]
    for found in (view.audits[:1], tuple(replace(each, steps=0) for each in view.audits), ()):
        assert problems_of(replace(view, audits=found)) == [("nothing-audited", ())]


@pytest.mark.parametrize(
    ("other_end", "quiet", "held_for", "kind"),
    [
        ("held", 0, 5, "nothing"),  # a checkpoint may still be being written
        ("held", 2, 5, "audited"),
        ("held", 0, 60, "audited"),
        ("none", 4, 5, "nothing"),
        ("none", 10, 12, "audited"),  # it waits for the one that is held, which is no hang
    ],
)
def test_when_the_job_is_ended(seen, other_end, quiet, held_for, kind):
    one, other = (replace(each, held_for=held_for) for each in seen["right_zero"].audits)
    found = replace(one, end="held"), replace(other, end=other_end)
    view = replace(seen["right_zero"], audits=found, quiet=quiet, waited=quiet)
    assert verdicts.of_running_job(Evidence(nodes=(view,)), limit=3).kind == kind
