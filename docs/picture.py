"""Run example/train.py under diagdist, and save what a terminal shows as docs/run.svg. Needs torch."""

import io
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console

from diagdist.report import json_format, terminal

DOCS, WIDTH = Path(__file__).parent, 100

with tempfile.TemporaryDirectory() as out:
    job = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3", "train.py"]
    flags = ["--hang-after=5", "--kill-on-hang", f"--out={out}", "--no-redact"]
    subprocess.run([sys.executable, "-m", "diagdist", "run", *flags, "--", *job], cwd=DOCS.parent / "example")
    saved = Path(out, "report.json").read_text(encoding="utf-8")
# Without this checkout's path and this machine's name.
saved = re.sub(r'[^" ]*/example/', "", saved).replace(f'"{socket.gethostname()}"', '"node0"')
report = json_format.parse(saved, "report.json")
console = Console(record=True, width=WIDTH, file=io.StringIO())
for line in terminal.render(report, WIDTH):
    console.print(line)
# rich's template fetches a font, which GitHub does not allow in a picture.
start, end = CONSOLE_SVG_FORMAT.index("@font-face"), CONSOLE_SVG_FORMAT.index(".{unique_id}-matrix")
template = CONSOLE_SVG_FORMAT[:start] + CONSOLE_SVG_FORMAT[end:]
console.save_svg(str(DOCS / "run.svg"), title="diagdist run", code_format=template, unique_id="run")
