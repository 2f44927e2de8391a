"""Lines for logs, and what `explain` makes of them."""

from harness import CHECKOUT

from diagdist.logs.explain import judge
from diagdist.logs.reader import Reader

LOGS = CHECKOUT / "tests/data/logs"


RAISED = (LOGS / "exception-2.13.0.log").read_text(encoding="utf-8")


def read(text, chunk=2**20):
    reader, data = Reader("log"), text.encode() if isinstance(text, str) else text
    for start in range(0, len(data), chunk):
        reader.feed(data[start : start + chunk])
    reader.close()
    return judge([reader])


def root(text):
    first = read(text)[0]
    return (first.cause, first.rank) if first.is_problem else None


def raised(rank, message, function="<module>"):
    tag = "" if rank is None else f"[rank{rank}]: "
    return f'{tag}Traceback (most recent call last):\n{tag}  File "t.py", line 1, in {function}\n{tag}    f()\n{tag}{message}\n'


STEPS, BAD = "step\n" * 200, "ValueError: bad"


CHAINED = "\nDuring handling of the above exception, another exception occurred:\n\n"


def timeout(rank, sequence=50, operation="ALLREDUCE", size=100, group="0(default_pg)"):
    return (
        f"[rank{rank}]:[E102 03:04:05.1 ProcessGroupNCCL.cpp:741] [PG GUID {group} Rank {rank}] Watchdog caught "
        f"collective operation timeout: WorkNCCL(SeqNum={sequence}, OpType={operation}, NumelIn={size}, "
        f"NumelOut={size}, Timeout(ms)=600000) ran for 600077 milliseconds before timing out.\n"
    )


def signal(rank, enqueued, completed):
    return (
        f"[rank{rank}]:[E102 03:04:06.1 ProcessGroupNCCL.cpp:1982] [PG ID 0 PG GUID 0(default_pg) Rank {rank}] "
        "Received a dump signal due to a collective timeout from  rank 0 and we will try our best to dump the "
        f"debug info. Last enqueued NCCL work: {enqueued}, last completed NCCL work: {completed}.\n"
    )
