"""As much of torch as the agent touches, for any Python. A job on it starts in milliseconds."""

import pickle
import sys
import types

recorder_reads = []


class ProcessGroupGloo:
    issued = ended = 0

    def rank(self):
        return 0

    def size(self):
        return 1

    def _get_sequence_number_for_group(self):
        return self.issued


def _status(*_):
    recorder_reads.append("status")
    numbers = (ProcessGroupGloo.issued, ProcessGroupGloo.ended)
    return '{"pg_status": {"0": {"last_enqueued_collective": %d, "last_completed_collective": %d}}}' % numbers  # noqa: UP031


def _entries():
    recorder_reads.append("entries")
    return pickle.dumps({"entries": []})


sys.modules["torch._C"] = types.ModuleType("torch._C")
_native = sys.modules["torch._C._distributed_c10d"] = types.ModuleType("torch._C._distributed_c10d")
vars(_native).update(ProcessGroup=ProcessGroupGloo, _dump_fr_trace_json=_status, _dump_fr_trace=_entries)
