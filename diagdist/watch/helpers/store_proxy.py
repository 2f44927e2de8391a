"""Carries out operations on the job's store for diagdist, which does not import torch.

For Python 3.8+. Each line of input is a JSON list of operations, and each line of output has their answers.
It ends when its input does, or when the store has gone.
"""

import datetime
import json
import sys

TIMEOUT_SECONDS = 20


def main(host: str, port: int, connect_seconds: int) -> None:
    import torch.distributed as dist

    # With no world size, a client is not counted among the ranks that the store waits for.
    store = dist.TCPStore(host, port, -1, False, datetime.timedelta(seconds=connect_seconds))
    store.set_timeout(datetime.timedelta(seconds=TIMEOUT_SECONDS))
    for line in sys.stdin:
        answers = []
        for name, *arguments in json.loads(line):
            answer = getattr(store, name)(*arguments)
            answers.append(answer.decode("ascii", "replace") if isinstance(answer, bytes) else answer)
        print("answers", json.dumps(answers), flush=True)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
