"""A log gives the same verdict however it was saved, and projects can add causes."""

import bz2
import gzip
import io
import json
import lzma
import re
import sys
import tarfile
import zipfile

import pytest
from harness import diagdist
from made_up_logs import RAISED, raised, read
from rich.console import Console

from diagdist.errors import UsageError
from diagdist.logs import sources
from diagdist.logs.explain import explain

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

LINES = RAISED.splitlines()


def zipped(members):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return packed.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        member = tarfile.TarInfo("logs/job.out")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def wrapped(text, width):
    return "".join(
        f"{line[at : at + width]}\n" for line in text.splitlines() for at in range(0, len(line) or 1, width)
    )


FORMS = {
    "zip": zipped({"test/3_Run tests.txt": RAISED}),
    "tar": tarred(RAISED.encode()),
    "tar in zip": zipped({"logs.tar.gz": tarred(RAISED.encode())}),
    "xz": lzma.compress(RAISED.encode()),
    "bz2": bz2.compress(RAISED.encode()),
    "zstd": zstd.compress(RAISED.encode()),
    "docker": "".join(json.dumps({"log": f"{line}\n", "stream": "stderr"}) + "\n" for line in LINES),
    "loki": json.dumps(
        {
            "data": {
                "result": [
                    {"stream": {}, "values": [[str(10**18 + n), line] for n, line in enumerate(LINES)][::-1]}
                ]
            }
        }
    ),
    "cloudwatch": json.dumps(
        {"events": [{"timestamp": n, "message": line} for n, line in enumerate(LINES)]}, indent=1
    ),
    "gcp": json.dumps(
        [{"timestamp": f"2026-01-02T03:04:05.{n:06}Z", "textPayload": line} for n, line in enumerate(LINES)][
            ::-1
        ]
    ),
    "notebook": json.dumps(
        {
            "cells": [
                {
                    "source": ["raise KeyError"],
                    "outputs": [{"output_type": "stream", "text": RAISED.splitlines(True)}],
                }
            ]
        }
    ),
    "80 columns": wrapped(RAISED, 80),
    "132 columns": wrapped(RAISED, 132),
    "open mpi 5": re.sub("(?m)^", "[prterun-n0-35@1,0]<stderr>: ", RAISED),
    "sagemaker": re.sub(r"(?m)^\[rank(\d)\]: ", r"[1,mpirank:\1,algo-1]<stderr>:", RAISED),
    "ray": re.sub("(?m)^", "(RayTrainWorker pid=511, ip=10.0.0.7) ", RAISED),
}


def verdict(tmp_path, data):
    (tmp_path / "saved").write_bytes(data if isinstance(data, bytes) else data.encode())
    first = explain([str(tmp_path / "saved")]).results[0]
    return first.cause, first.rank, first.summary


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_plain_logs_verdict(form, tmp_path):
    assert verdict(tmp_path, FORMS[form]) == verdict(tmp_path, RAISED)


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("cp1252", "Die Datei für Größen ist ungültig"), ("gbk", "系统找不到指定的文件，请检查数据集的路径")],  # noqa: RUF001
)
def test_other_encodings(encoding, message, tmp_path):
    assert verdict(tmp_path, raised(1, f"OSError: {message}").encode(encoding))[2] == f"OSError: {message}"


@pytest.mark.parametrize("width", [60, 100])
def test_richs_own_box(width):
    message = "the words of this message do not fit on one line of the console, " * 2 + "so rich wraps them"
    console = Console(file=io.StringIO(), width=width, legacy_windows=False)
    try:
        raise ValueError(message)
    except ValueError:
        console.print_exception()
    first = read(console.file.getvalue())[0]
    assert (first.summary, first.evidence[0].frames[0].function) == (
        f"ValueError: {message}",
        "test_richs_own_box",
    )


def test_every_file_that_is_skipped_is_named(tmp_path):
    files = {"job.log": RAISED.encode(), "empty.log": b"", "train.py": b"1", "core": bytes(range(256)) * 9}
    for name, data in {**files, "cut.zip": zipped({"a": RAISED})[:40]}.items():
        (tmp_path / name).write_bytes(data)
    run = diagdist("explain", tmp_path)
    assert run.code == 1
    assert all(name in "".join(run.out.split()) for name in ("empty.log", "train.py", "core:", "cut.zip"))


def test_what_unpacks_beyond_the_limits_is_refused(tmp_path, monkeypatch):
    nested = RAISED.encode()
    for _ in range(9):
        nested = gzip.compress(nested)
    with pytest.raises(UsageError, match="limit"):
        verdict(tmp_path, nested)
    monkeypatch.setattr(sources, "ALLOWED_BYTES", 2**20)
    with pytest.raises(UsageError, match="limit"):
        verdict(tmp_path, bz2.compress(b"step 1\n" * 3_000_000))


CAUSES = """\
- id: shard-missing
  title: A shard of the dataset is missing
  explanation: The copy to this node has not finished.
  action: retry
  signatures: ['no shard \\d+']
  fixes: [{text: Wait for the copy.}]
"""
OWN_ERROR = raised(1, "LookupError: no shard 7")


def test_a_projects_own_causes(tmp_path):
    (tmp_path / "causes.yaml").write_text(CAUSES)
    first = diagdist("explain", "-", "--causes", tmp_path / "causes.yaml", "--format=json", stdin=OWN_ERROR)
    assert [first.report["results"][0][key] for key in ("cause", "action")] == ["shard-missing", "retry"]
    (tmp_path / "causes.yaml").write_text(CAUSES.replace("action", "acton"))
    assert diagdist("explain", "-", "--causes", tmp_path / "causes.yaml", stdin=OWN_ERROR).refused(
        "did you mean"
    )


def test_a_package_announces_its_causes_and_is_not_imported(tmp_path):
    files = {
        "mine/__init__.py": "raise SystemExit(9)",
        "mine/causes.yaml": CAUSES,
        "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
        "mine-1.dist-info/entry_points.txt": "[diagdist.causes]\nmine = mine:causes.yaml\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    run = diagdist("explain", "-", "--format=json", stdin=OWN_ERROR, variables={"PYTHONPATH": tmp_path})
    assert run.report["results"][0]["cause"] == "shard-missing"
