"""Run the real workflow or action with act, from another repository. Start this in a namespace with only loopback.

Arguments: a scratch folder, act, a wheelhouse, an interpreter, the folder of uv, and an event.
It prints what happened as JSON. The issues of an earlier run in the same folder are still there.
"""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(CHECKOUT / "tests/support"))
from servers import TOKEN, GitHub  # noqa: E402

# The inputs of each action that act cannot fetch, and a script that stands in for it.
STAND_INS = {
    "checkout": (
        "repository ref token path persist-credentials",
        'test "$repository@$ref" = OWNER/diagdist@main; test -n "$token"; cp -r "$SCRATCH/tool" "$path"',
    ),
    "setup-python": ("python-version allow-prereleases", "true"),
    "setup-uv": (
        "cache-suffix prune-cache ignore-nothing-to-cache ignore-empty-workdir",
        'echo "$UV_FOLDER" >>"$GITHUB_PATH"; echo PIP_CONFIG_FILE=/dev/null >>"$GITHUB_ENV"',
    ),
    "upload-artifact": ("name path overwrite", 'cp -r "$(head -1 <<<"$path")" "$SCRATCH/artifacts/$name"'),
    "download-artifact": ("pattern path", 'mkdir -p "$path"; cp -r "$SCRATCH"/artifacts/$pattern "$path"'),
}


def stand_in(folder, names, script):
    variables = {name: f"${{{{ inputs.{name} }}}}" for name in names.split() if "-" not in name}
    step = {"shell": "bash", "env": variables, "run": script}
    folder.mkdir(exist_ok=True)
    action = {
        "name": folder.name,
        "inputs": {
            name: {"default": "${{ github.token }}"} if name == "token" else {} for name in names.split()
        },
        "runs": {"using": "composite", "steps": [step]},
    }
    (folder / "action.yml").write_text(json.dumps(action))


def main(scratch, act, wheelhouse, python, uv_folder, event):
    shutil.rmtree(scratch / "artifacts", ignore_errors=True)
    (scratch / "artifacts").mkdir()
    for name in subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=CHECKOUT, text=True
    ).splitlines():
        (scratch / "tool" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, scratch / "tool" / name)
    local = {"OWNER/diagdist@main": scratch / "tool"}
    steps = "".join(
        (CHECKOUT / name).read_text()
        for name in ("action.yml", ".github/workflows/distributed.yml", "docs/audit.md")
    )
    for use, name in set(re.findall(r"uses: ([\w-]+/([\w-]+)@\w+)", steps)):
        stand_in(scratch / name, *STAND_INS[name])
        local[use] = scratch / name
    github = GitHub()
    github.login = None
    if (scratch / "outcome.json").exists():
        github.issues = json.loads((scratch / "outcome.json").read_text())["issues"]
    with github.serving() as url:
        command = [
            act,
            event,
            "--json",
            "-P",
            "ubuntu-24.04=-self-hosted",
            "-P",
            "self-hosted=-self-hosted",
            "-s",
            f"GITHUB_TOKEN={TOKEN}",
        ]
        command += ["--artifact-server-addr=127.0.0.1", "--cache-server-addr=127.0.0.1", "--no-cache-server"]
        command += [
            "--container-daemon-socket=-",
            "--action-offline-mode",
            f"--action-cache-path={scratch}/cache",
        ]
        command += [f"--{kind}-file=/dev/null" for kind in ("env", "secret", "var", "input")]
        command += [f"--local-repository={use}={folder}" for use, folder in local.items()]
        command += [f"--env=GITHUB_API_URL={url}", "--env=GITHUB_REPOSITORY=o/r"]
        variables = {
            "PATH": f"{Path(python).parent}:/usr/bin:/bin",
            "HOME": str(scratch),
            "SCRATCH": str(scratch),
        }
        # A job that sets up uv takes the wheelhouse away from pip, so a cell that fell back to pip would fail.
        (scratch / "pip.conf").write_text(f"[global]\nno-index = true\nfind-links = {wheelhouse}\n")
        variables |= {
            "ACT_DISABLE_VERSION_CHECK": "1",
            "UV_FOLDER": uv_folder,
            "UV_OFFLINE": "1",
            "UV_FIND_LINKS": wheelhouse,
            "PIP_CONFIG_FILE": str(scratch / "pip.conf"),
        }
        done = subprocess.run(command, cwd=scratch / "caller", env=variables, capture_output=True, text=True)
    (scratch / "act.log").write_text(done.stdout + done.stderr)
    events = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    outcome = {
        "code": done.returncode,
        "reports": len(list(scratch.glob("artifacts/*/report.json"))),
        "summary": "".join(event["content"] for event in events if event.get("command") == "summary"),
        "errors": [event["msg"] for event in events if event.get("command") == "error"],
        "groups": [event["arg"] for event in events if event.get("command") == "group"],
        "outputs": {
            event["name"]: event["arg"]
            for event in events
            if event.get("command") == "set-output" and "name" in event
        },
        "comments": [comment["body"] for comment in github.comments],
        "issues": github.issues,
    }
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
