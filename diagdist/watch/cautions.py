"""What is worth saying of a watched job, though it did not end it."""

import socket
from dataclasses import replace

from diagdist.blame import results, sentences
from diagdist.blame.decide import decide
from diagdist.observe import states
from diagdist.observe.stragglers import Straggler
from diagdist.observe.workers import Workers
from diagdist.report.model import Result
from diagdist.report.wording import name_ranks


def for_straggler(straggler: Straggler) -> Result:
    places = [f"{share:.0%} in {sentences.describe_site(frame)}" for frame, share in straggler.places]
    summary = (
        f"the other ranks waited for {name_ranks(straggler.ranks)} during {straggler.share:.0%} of the job, "
        f"at {straggler.waits} or more steps"
    )
    result = Result(
        id="job.straggler",
        status="warn",
        summary=f"{summary}. Rank {straggler.ranks[0]} spent that time {', '.join(places)}"
        if places
        else summary,
        rank=straggler.ranks[0],
        culprits=straggler.ranks,
        host=socket.gethostname(),
    )
    return results.with_cause(result, "straggler")


def for_earlier_attempts(workers: Workers) -> list[Result]:
    """Why the job was restarted. That did not end it, so it is a warning."""
    found = []
    for attempt in range(max(workers.attempt - 3, 0), workers.attempt):
        ranks = [worker for worker in workers.all if worker.identity.attempt == attempt]
        failures = [
            state for worker in ranks if worker.rank is not None for state in states.own_failures(worker)
        ]
        if failure := decide(failures).failure:
            result = results.for_state(failure, "job", "warn")
            summary = f"this ended attempt {attempt + 1} of {workers.attempt + 1}: {result.summary}"
            found.append(replace(result, id=f"job.attempt-{attempt + 1}", summary=summary))
    return found
