"""Several real hosts on one machine. Run this inside a new network and mount namespace.

It reads a description as JSON on its input, runs one command on each host, and prints how each ended.
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.DEVNULL)


def main(commands, setup=None, hosts=None):
    """Host N is nodeN at 10.9.0.(N+1), on eth0. `setup` and `hosts` give it shell code and a hosts file."""
    shell("mount -t tmpfs none /run; ip link add switch mtu 9000 type bridge; ip link set switch up")
    everyone = "".join(f"10.9.0.{number + 1} node{number}\n" for number in range(len(commands)))
    started = []
    with tempfile.TemporaryDirectory() as name:
        for number, command in enumerate(commands):
            shell(f"""
                ip netns add n{number}
                ip link add port{number} mtu 9000 type veth peer name eth0 netns n{number}
                ip link set port{number} master switch up
                ip -n n{number} address add 10.9.0.{number + 1}/24 dev eth0
                ip -n n{number} link set eth0 mtu 1500 up
                ip -n n{number} link set lo up
                ip netns exec n{number} sh -ec '{(setup or {}).get(str(number), "")}'
            """)
            table, output = Path(name, f"hosts{number}"), Path(name, f"out{number}")
            table.write_text(f"127.0.0.1 localhost\n{(hosts or {}).get(str(number), '')}\n{everyone}")
            script = (
                f'hostname node{number}; mount --bind {table} /etc/hosts; exec "$@" >{output} 2>{output}.err'
            )
            started.append(
                (
                    output,
                    [
                        "nsenter",
                        f"--net=/run/netns/n{number}",
                        "unshare",
                        "--uts",
                        "--mount",
                        "sh",
                        "-ec",
                        script,
                        "sh",
                        *(command or ["true"]),
                    ],
                )
            )
        began = time.monotonic()
        processes = [subprocess.Popen(command) for _, command in started]
        codes = [process.wait() for process in processes]
        outputs = [
            [code, path.read_text(), path.with_suffix(".err").read_text()]
            for code, (path, _) in zip(codes, started, strict=True)
        ]
    print(json.dumps({"runs": outputs, "seconds": time.monotonic() - began}))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
