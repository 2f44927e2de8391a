import _thread
import signal
import time

import torch

_pg_names = {}


class GroupMember:
    WORLD = None


def rendezvous():
    pass


def _update_default_pg(group):
    GroupMember.WORLD, _pg_names[group] = group, "0"


def init_process_group(init_method=None, rank=0, world_size=1, store=None):
    rendezvous()
    # Like gloo, it has a thread, of which newer Pythons warn at a fork.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    _thread.start_new_thread(time.sleep, (10**6,))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    default_pg = torch.ProcessGroupGloo()
    _update_default_pg(default_pg)


def barrier(seconds=0):
    torch.ProcessGroupGloo.issued += 1
    time.sleep(seconds)
    torch.ProcessGroupGloo.ended += 1
