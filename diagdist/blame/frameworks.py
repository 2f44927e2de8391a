"""Tell from a stack which framework made a call, and what kind of work a rank is at."""

import re
from collections.abc import Iterable

from diagdist.model import stacks
from diagdist.model.report import Frame
from diagdist.model.stacks import Stack

# By the topic under which the catalogue has advice: its files, and what to call its functions.
_FRAMEWORKS = {
    "checkpointer": (r"/torch/distributed/checkpoint/", "the checkpointer's"),
    "pipelining": (r"/torch/distributed/pipelining/", "pipelining's"),
    "torchmetrics": (r"/torchmetrics/", "torchmetrics'"),
    "lightning": (r"/(lightning|pytorch_lightning|lightning_fabric)/", "Lightning's"),
    "trainer": (r"/transformers/trainer\w*\.py$", "the Trainer's"),
    "deepspeed": (r"/deepspeed/", "DeepSpeed's"),
    "accelerate": (r"/accelerate/", "accelerate's"),
    "ray": (r"/ray/train/", "Ray Train's"),
}
# These only hand a call on to torch.
_PLUMBING = re.compile(r"/(strategies|plugins|utilities|utils|comm)/|/(\w*utils|call|state|logger)\.py$")
_SAVING = re.compile(r"(?i)save|saving|checkpoint|ckpt|snapshot")


def maker_of(stack: Stack) -> tuple[str, Frame] | None:
    """The topic and the function of the framework that made the innermost call, unless the user's code did."""
    inner = []
    for frame in stack:
        if stacks.is_own_code(frame):
            break
        if not frame.function.startswith("<"):
            inner.append(frame)
    for topic, (files, _) in _FRAMEWORKS.items():
        frames = [frame for frame in inner if re.search(files, _path(frame))]
        if frames:
            return topic, next((frame for frame in frames if not _PLUMBING.search(_path(frame))), frames[-1])
    return None


def owner_of(topic: str) -> str:
    return _FRAMEWORKS[topic][1]


def topic_of(called_from: Iterable[Stack]) -> str:
    topics = {maker[0] for maker in map(maker_of, called_from) if maker}
    return next((topic for topic in _FRAMEWORKS if topic in topics), "")


def is_saving(stack: Stack) -> bool:
    """torch.utils.checkpoint recomputes activations, and saves nothing."""
    for frame in stack:
        is_loading = "load" in frame.function.lower()
        if _SAVING.search(frame.function) and not is_loading and "/torch/utils/" not in _path(frame):
            return True
        if stacks.is_own_code(frame):
            break
    return False


def _path(frame: Frame) -> str:
    return frame.file.replace("\\", "/")
