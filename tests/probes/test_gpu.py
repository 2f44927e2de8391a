"""The GPU checks, on facts of the kind that real machines give. No GPU runs here."""

import asyncio
import sys
from dataclasses import replace

import pytest

from diagdist.checking.schedule import timed
from diagdist.probes import CHECKS
from diagdist.probes.check import Context, Options
from diagdist.probes.facts import Facts, Gpu, Survey
from diagdist.probes.gpu import compute, health, settings
from diagdist.probes.gpu.survey import parse_listing, with_free_memory
from diagdist.probes.judging import broken
from diagdist.processes.outcome import Outcome, Record

LISTING = "GPU-aaa, NVIDIA A100, 40000, 535.104.05\nGPU-bbb, NVIDIA A100, 300, 535.104.05\n"
ATTACHED = parse_listing(LISTING).attached
TWO = Survey("12.1", ATTACHED, "", "2.20.5", ATTACHED, "535.104.05")
OLD_DRIVER = replace(
    TWO, usable=(), error="The NVIDIA driver on your system is too old (found version 11040)."
)
NO_DRIVER = "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."
BROKEN = Survey("12.1", error="No CUDA GPUs are available", smi_error=NO_DRIVER, is_on_bus=True)
ROCM = Survey("6.2", (Gpu("", "MI300X"),), nccl="2.20.5", is_rocm=True, is_on_bus=True)
ISOLATED = {"SLURM_GPUS_PER_TASK": "1", "SLURM_STEP_TASKS_PER_NODE": "4(x2)"}


def judge(check_id, survey, variables=None, **options):
    async def run():
        (gathered := asyncio.Future()).set_result(survey)
        facts = Facts(gpu_surveys={frozenset((variables or {}).items()): gathered})
        return await timed(
            CHECKS[check_id], Context(Options(sys.executable, **options), None, variables or {}, facts=facts)
        )

    result = asyncio.run(run())
    return result.status, result.cause


@pytest.mark.parametrize(
    ("check_id", "survey", "variables", "options", "expected"),
    [
        ("gpu.driver", TWO, {}, {}, ("pass", None)),
        ("gpu.driver", OLD_DRIVER, {}, {}, ("fail", "cuda-driver-mismatch")),
        ("gpu.driver", Survey("12.1", error="Found no NVIDIA driver"), {}, {}, ("skip", None)),
        ("gpu.driver", BROKEN, {}, {}, ("fail", "gpu-driver-broken")),
        ("gpu.driver", replace(BROKEN, is_on_bus=False), {}, {}, ("warn", "gpu-driver-broken")),
        ("gpu.driver", replace(BROKEN, smi_error="No devices were found"), {}, {}, ("skip", None)),
        (
            "gpu.driver",
            replace(BROKEN, smi_error="Failed to initialize NVML: Unknown Error"),
            {},
            {},
            ("fail", "container-lost-gpus"),
        ),
        (
            "gpu.driver",
            replace(TWO, usable=(), error="Error 802: system not yet initialized"),
            {},
            {},
            ("fail", "fabric-manager-down"),
        ),
        (
            "gpu.driver",
            replace(ROCM, usable=(), error="No HIP GPUs are available"),
            {},
            {},
            ("fail", "nccl-no-gpus"),
        ),
        ("gpu.driver", replace(ROCM, usable=()), {"ROCR_VISIBLE_DEVICES": ""}, {}, ("skip", None)),
        (
            "gpu.visible-devices",
            replace(ROCM, usable=()),
            {"ROCR_VISIBLE_DEVICES": "4", "HIP_VISIBLE_DEVICES": "4"},
            {"gpus": 1},
            ("fail", "bad-variable"),
        ),
        ("gpu.count", replace(TWO, usable=ATTACHED[:1]), ISOLATED, {}, ("warn", "slurm-gpu-isolation")),
        ("gpu.nccl", replace(TWO, nccl=None, is_windows=True), {}, {}, ("skip", None)),
        ("gpu.kernel", TWO, {}, {"gpus": 2}, ("fail", "gpu-busy")),
        ("host.variables", TWO, {"TORCH_NCCL_BLOCKING_WAIT": ""}, {}, ("fail", "bad-variable")),
        ("host.variables", Survey(), {"TORCH_NCCL_BLOCKING_WAIT": "on"}, {}, ("warn", "bad-variable")),
        ("gpu.count", TWO, {}, {"gpus": 2}, ("pass", None)),
        ("gpu.count", TWO, {}, {"gpus": 4}, ("fail", "invalid-device-ordinal")),
        ("gpu.count", TWO, {}, {"nproc_per_node": 4}, ("warn", "invalid-device-ordinal")),
        ("gpu.nccl", replace(TWO, nccl=None), {}, {"gpus": 1}, ("fail", "nccl-not-built-in")),
        (
            "gpu.visible-devices",
            replace(TWO, usable=()),
            {"CUDA_VISIBLE_DEVICES": "7"},
            {},
            ("fail", "bad-variable"),
        ),
        ("gpu.visible-devices", TWO, {"CUDA_VISIBLE_DEVICES": "0,0"}, {}, ("warn", "bad-variable")),
        ("gpu.visible-devices", TWO, {"CUDA_VISIBLE_DEVICES": "1,GPU-aa"}, {}, ("pass", None)),
        ("gpu.nccl-interface", TWO, {"NCCL_SOCKET_IFNAME": "=nope9"}, {}, ("fail", "nccl-ifname-not-found")),
        (
            "gpu.nccl-interface",
            Survey(),
            {"NCCL_SOCKET_IFNAME": "nope9"},
            {},
            ("warn", "nccl-ifname-not-found"),
        ),
        ("gpu.all-reduce", TWO, {}, {"gpus": 2}, ("fail", "gpu-busy")),
        ("gpu.all-reduce", replace(TWO, usable=ATTACHED[1:]), {}, {}, ("skip", None)),
    ],
)
def test_verdicts(check_id, survey, variables, options, expected):
    assert judge(check_id, survey, variables, **options) == expected


def test_the_all_reduce_leaves_a_full_gpu_alone():
    async def planned():
        (gathered := asyncio.Future()).set_result(replace(TWO, usable=ATTACHED[::-1]))
        live = CHECKS["gpu.all-reduce"].how
        context = Context(Options(""), None, {}, facts=Facts(gpu_surveys={frozenset(): gathered}))
        return await live.prepare(context, live.plan)

    plan = asyncio.run(planned())
    assert (plan.ranks, plan.variables) == (1, {"GPU_INDEXES": "1"})


@pytest.mark.parametrize(
    ("stage", "cause"),
    [("all-reducing", "nccl-p2p-broken"), ("creating NCCL's communicator", "nccl-start-stalled")],
)
def test_only_a_hang_after_the_communicator_points_to_peer_access(stage, cause):
    outcome = Outcome(
        2, tuple(Record(rank=rank, step=0, stage=stage) for rank in (0, 1)), (None, None), "", 60
    )
    assert compute.explain_all_reduce(None, outcome, broken(outcome)).cause == cause


@pytest.mark.parametrize(
    ("built", "gpu", "expected"),
    [
        ("sm_75 sm_90", "sm_70", False),
        ("sm_80", "sm_86", True),
        ("sm_90", "sm_120", False),
        ("compute_90", "sm_120", True),
    ],
)
def test_which_gpus_a_build_has_code_for(built, gpu, expected):
    assert Survey(architectures=tuple(built.split())).has_code_for(Gpu("", "", architecture=gpu)) == expected


@pytest.mark.parametrize(
    ("count", "fails", "gpus", "links"),
    [
        (8, lambda pair: 5 in pair, (5,), ()),
        (3, lambda pair: 0 in pair, (0,), ()),
        (8, lambda pair: pair == (3, 4), (), ((3, 4),)),
        (8, lambda pair: pair == (2, 3), (), ((2, 3),)),
        (8, lambda pair: True, (), ()),
        (8, lambda pair: False, (), ()),
    ],
)
def test_pairs_find_the_gpu_or_the_link(count, fails, gpus, links):
    async def works(pair):
        return not fails(pair)

    found = asyncio.run(compute.search(range(count), works))
    assert (found.gpus, found.links) == (gpus, links)


XID = "[{}.1] NVRM: Xid (PCI:0000:9b:00): {}, pid=7, some words\n"
LINKS = "GPU {}: NVIDIA {} (UUID: GPU-a)\n\t Link 0: 25 GB/s\n\t Link 1: {}\n"
UP, DOWN = ["4: ACTIVE", "5: LinkUp", "InfiniBand"], ["1: DOWN", "2: Polling", "InfiniBand"]


@pytest.mark.parametrize(
    ("result", "status", "raw"),
    [
        (health.judge_memory("0, 0\n1, 3\n", ""), "warn", "total=3"),
        (health.judge_memory("0, 0\n", "GPU-a, Yes\n"), "warn", "failure=Yes"),
        (health.judge_memory("0, 0\n", "GPU-a, No\n"), "pass", "dcgmi"),
        (health.judge_memory("0, [N/A]\n", "GPU-a, [N/A]\n"), "skip", ""),
        (health.judge_xids(XID.format(99_000, 79), 100_000), "warn", "): 79,"),
        (health.judge_xids(XID.format(5, 79) + XID.format(99_000, 31), 100_000), "pass", ""),
        (
            health.judge_nvlinks(
                LINKS.format(0, "A100-SXM4", "25 GB/s") + LINKS.format(1, "A100-SXM4", "<inactive>")
            ),
            "warn",
            "GPU 1 has Link 1",
        ),
        (
            health.judge_nvlinks(
                LINKS.format(0, "A100 PCIe", "<inactive>") + LINKS.format(1, "A100 PCIe", "<inactive>")
            ),
            "pass",
            "",
        ),
        (health.judge_nvlinks(""), "skip", ""),
        (
            health.judge_nvlinks(
                "GPU 0: NVIDIA B200 (UUID: a)\n Link 0: 50 GB/s\nGPU 1: NVIDIA B200 (UUID: b)\n"
                "NVML: Unable to retrieve NVLink information as all links are inActive\n"
            ),
            "warn",
            "GPU 1 has all its links inactive",
        ),
        (health.judge_ports({"mlx4_0:1": UP, "mlx4_0:2": DOWN}, "mlx4_0:1"), "pass", "1 port"),
        (health.judge_ports({"mlx4_0:1": UP, "mlx4_0:2": DOWN}, "^mlx4_0:2"), "pass", "1 port"),
        (health.judge_ports({"mlx4_0:1": UP, "mlx4_0:2": DOWN}, "=mlx4_0"), "warn", "mlx4_0:2"),
        (health.judge_ports({"mlx5_0:1": UP, "mlx5_1:1": DOWN}, ""), "warn", "mlx5_1:1 is 1: DOWN"),
        (health.judge_ports({"mlx5_0:1": UP, "mlx5_1:1": DOWN}, "^mlx5_1"), "pass", ""),
    ],
)
def test_reported_health(result, status, raw):
    assert (result.status, raw in result.summary) == (status, True)


def test_free_memory_follows_the_visible_order_when_torch_gives_no_uuid():
    assert (
        with_free_memory([Gpu("", "NVIDIA A100")], ATTACHED, {"CUDA_VISIBLE_DEVICES": "1"})[0].free_mb == 300
    )


@pytest.mark.parametrize(
    ("setting", "chosen"),
    [("eth", ["eth0", "eth1"]), ("=eth", []), ("^docker,lo", ["eth0", "eth1"]), ("^=eth0,lo", ["eth1"])],
)
def test_nccl_interface_rules(setting, chosen):
    assert settings.nccl_interfaces(setting, ["eth0", "eth1", "lo"]) == chosen
