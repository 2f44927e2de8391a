"""GPUs, their driver and NCCL, as far as they can be judged from one survey."""

import re
from collections.abc import Awaitable, Callable, Mapping

from diagdist.causes.matching import definite_cause
from diagdist.model.report import Fix, Result, Status
from diagdist.probes.check import Check, Context, Options, passed, skipped, verdict
from diagdist.probes.facts import Gpu, Survey
from diagdist.probes.gpu import settings
from diagdist.probes.gpu.settings import why_none
from diagdist.probes.gpu.survey import survey
from diagdist.report.wording import counted

Variables = Mapping[str, str]
_FINDS_NONE = re.compile(r"Found no NVIDIA driver|No (CUDA|HIP) GPUs are available|^$")
_IS_GIVEN_NONE = "No devices were found"  # nvidia-smi, in a job that has not asked for a GPU


def _severity(gpus: Survey, options: Options) -> Status:
    """A bad GPU setting breaks ordinary jobs only where there are GPUs."""
    return "fail" if options.gpus or gpus.usable or (gpus.build and gpus.attached) else "warn"


def judge_visible_devices(gpus: Survey, options: Options, variables: Variables) -> Result:
    chosen, among = settings.visibility(gpus, variables), gpus.attached
    for name, setting in chosen.items():
        if not settings.hides_all(setting) and (fault := settings.visible_devices_fault(setting, among)):
            return verdict(
                "warn" if gpus.usable else _severity(gpus, options),
                f"{name}={setting!r}: {fault}",
                "bad-variable",
                variables={name: setting},
                fixes=(Fix(f"Unset {name}."),),  # not tried: the other GPUs may be somebody else's
            )
        among = tuple(Gpu("", "") for _ in setting.split(","))
    if not gpus.usable:
        return skipped(why_none(gpus, variables))
    return passed(
        "; ".join(f"{name} is {value}" for name, value in chosen.items()) or "no variable hides a GPU"
    )


def judge_driver(gpus: Survey, options: Options, variables: Variables) -> Result:
    if gpus.breakdown:
        return gpus.breakdown
    pair = f"driver {gpus.driver or 'of unknown version'} with a torch built for {gpus.build}"
    sources = {"ROCm" if gpus.is_rocm else "CUDA": gpus.error, "nvidia-smi": gpus.smi_error}
    words = "; ".join(f"{source} says: {text}" for source, text in sources.items() if text)
    named = [
        cause for text in sources.values() if (cause := definite_cause(text)) not in (None, "nccl-no-gpus")
    ]
    # CUDA's "unknown error" only says that something is wrong, and nvidia-smi may say what.
    cause = min(named, key=lambda cause: cause == "cuda-unknown-error", default=None)
    if gpus.usable:
        return verdict("warn", f"{pair}: {words}", cause) if cause else passed(f"CUDA starts on {pair}")
    if not gpus.build or settings.hider(gpus, variables):
        return skipped(why_none(gpus, variables))
    has_broken_tool = bool(gpus.smi_error) and _IS_GIVEN_NONE not in gpus.smi_error and not gpus.is_rocm
    finds_none = bool(_FINDS_NONE.search(gpus.error))
    if finds_none and not (gpus.attached or has_broken_tool or (gpus.is_rocm and gpus.is_on_bus)):
        return skipped(why_none(gpus, variables))
    cause = cause or ("nccl-no-gpus" if finds_none and not has_broken_tool else "gpu-driver-broken")
    if finds_none and cause == "gpu-driver-broken" and gpus.is_on_bus is False and not options.gpus:
        return verdict(
            "warn", f"{words}. The PCI bus shows no NVIDIA GPU, so this machine may have none", cause
        )
    return verdict("fail", f"{pair}: {words or 'torch finds none of the GPUs'}", cause)


def judge_count(gpus: Survey, options: Options, variables: Variables) -> Result:
    have = len(gpus.usable)
    if not have:
        why = why_none(gpus, variables)
        return (
            verdict("fail", f"--gpus {options.gpus}, but {why}", "nccl-no-gpus")
            if options.gpus
            else skipped(why)
        )
    seen = f"torch sees {counted(have, 'GPU')}"
    if isolation := settings.slurm_isolation(variables, have):
        return verdict(
            "fail" if have < options.gpus else "warn", f"{seen}: {isolation}", "slurm-gpu-isolation"
        )
    if have < options.gpus:
        return verdict("fail", f"--gpus {options.gpus}, but {seen}", "invalid-device-ordinal")
    if have < (options.nproc_per_node or 0):
        summary = f"{options.nproc_per_node} ranks, but {seen}: a job with one GPU for each rank fails"
        return verdict("fail" if options.gpus else "warn", summary, "invalid-device-ordinal")
    return passed(f"{seen}: " + ", ".join(dict.fromkeys(gpu.name for gpu in gpus.usable)))


def judge_nccl(gpus: Survey, options: Options, variables: Variables) -> Result:
    if not gpus.usable:
        return skipped(why_none(gpus, variables))
    if not gpus.nccl and gpus.is_windows and options.gpus < 2:
        return skipped("there is no NCCL for Windows; use the gloo backend")
    if not gpus.nccl:
        return verdict("fail" if options.gpus else "warn", "there are GPUs, but no NCCL", "nccl-not-built-in")
    if gpus.loaded_nccl in (None, gpus.nccl):
        return passed(f"NCCL {gpus.nccl} is {'loaded' if gpus.loaded_nccl else 'built in'}")
    return passed(
        f"NCCL {gpus.loaded_nccl} is loaded from {gpus.nccl_file}; torch was built with {gpus.nccl}"
    )


def judge_nccl_interface(gpus: Survey, options: Options, variables: Variables) -> Result:
    usable, family = settings.interfaces_for_nccl(variables), variables.get("NCCL_SOCKET_FAMILY")
    of_family = f" and have an {family} address" if family else ""
    if found := settings.nccl_setting("NCCL_SOCKET_IFNAME", variables):
        value, source = found
        if chosen := settings.nccl_interfaces(value, usable):
            return passed(f"NCCL_SOCKET_IFNAME selects {', '.join(chosen)}")
        return verdict(
            _severity(gpus, options),
            f"NCCL_SOCKET_IFNAME={value!r} in {source} matches none of those that run{of_family}: "
            + (", ".join(usable) or "there are none"),
            "nccl-ifname-not-found",
            variables={"NCCL_SOCKET_IFNAME": value},
        )
    if family and not usable:
        unset = Fix("Unset NCCL_SOCKET_FAMILY.", variables={"NCCL_SOCKET_FAMILY": None})
        summary = f"no running interface has an address of NCCL_SOCKET_FAMILY={family}"
        return verdict(
            _severity(gpus, options),
            summary,
            "bad-variable",
            variables={"NCCL_SOCKET_FAMILY": family},
            fixes=(unset,),
        )
    return passed("NCCL chooses its own interface") if gpus.usable else skipped(why_none(gpus, variables))


def _from_survey(
    judge: Callable[[Survey, Options, Variables], Result],
) -> Callable[[Context], Awaitable[Result]]:
    async def check(context: Context) -> Result:
        return judge(await survey(context), context.options, context.variables)

    return check


CHECKS = (
    Check(
        "gpu.visible-devices",
        "CUDA_VISIBLE_DEVICES, and ROCm's variables like it, name GPUs that exist",
        _from_survey(judge_visible_devices),
        requires=("install.distributed",),
    ),
    Check(
        "gpu.driver",
        "CUDA starts with this driver and this build",
        _from_survey(judge_driver),
        ("gpu.visible-devices",),
    ),
    Check(
        "gpu.count",
        "There are GPUs for --gpus and for every rank",
        _from_survey(judge_count),
        ("gpu.driver",),
    ),
    Check(
        "gpu.nccl", "NCCL is built in, and which version is loaded", _from_survey(judge_nccl), ("gpu.driver",)
    ),
    Check(
        "gpu.nccl-interface",
        "NCCL_SOCKET_IFNAME, in the environment or an nccl.conf, matches an interface",
        _from_survey(judge_nccl_interface),
        requires=("install.distributed", "host.loopback"),
    ),
)
