"""However diagdist ends, its processes end too."""

import signal
import subprocess

import pytest
from harness import DIAGDIST, PATIENCE, Tracked, posix_only, sabotaged_python, wait_until

STUBBORN = """
    def stay(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        open({marks!r} + os.environ["RANK"], "w").close()
        time.sleep(9999)
    dist.all_reduce = stay
"""


@posix_only
@pytest.mark.parametrize(("name", "code"), [("SIGINT", 130), ("SIGTERM", 130), ("SIGKILL", -9)])
@pytest.mark.torch
def test_a_signal_leaves_no_worker_and_no_file(name, code, tmp_path):
    python, tracked = sabotaged_python(tmp_path, STUBBORN.format(marks=str(tmp_path / "rank"))), Tracked()
    command = [
        *DIAGDIST,
        "doctor",
        "--python",
        python,
        "--only=launch.static",
        "--skip=collectives.gloo",
        "--timeout=900",
    ]
    with subprocess.Popen(command, env=tracked.variables, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(list(tmp_path.glob("rank?"))) == 2 or process.poll() is not None)
        process.send_signal(getattr(signal, name))
        errors = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == code
    assert "Traceback" not in errors
    tracked.assert_clean()
