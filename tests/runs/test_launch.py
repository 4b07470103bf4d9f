"""Whom the launcher waits for, and whose error it raises."""

import multiprocessing
import pickle
import time

import pytest

from fnrobust import RunError
from fnrobust.parallel import PeerLost
from fnrobust.runs import Interrupted, launch
from fnrobust.runs.loop.loop import Diverged


def end_with(error, seconds, pipe):
    time.sleep(seconds)
    pipe.send_bytes(pickle.dumps(error))


@pytest.mark.parametrize(
    ("kind", "seconds", "waited"),
    [(Interrupted, 1, True), (Diverged, 1, True), (RunError, 60, False)],
)
def test_rank_0_may_finish_its_upload_after_an_agreed_end(monkeypatch, kind, seconds, waited):
    monkeypatch.setattr(launch, "GRACE_SECONDS", 0)
    fork = multiprocessing.get_context("fork")
    receivers, senders = zip(fork.Pipe(False), fork.Pipe(False), strict=True)
    workers = [
        fork.Process(target=end_with, args=(kind("stop"), delay, sender))
        for delay, sender in zip((seconds, 0), senders, strict=True)
    ]
    for worker in workers:
        worker.start()
    outcomes = launch._outcomes(workers, receivers)
    for worker in workers:
        worker.kill()
        worker.join()
    assert (0 in outcomes) == waited and isinstance(outcomes[1], kind)


def test_the_cause_is_raised_though_a_lost_peer_was_reported_first():
    with pytest.raises(RunError, match="disk"):
        launch._raise_first_cause({0: PeerLost("another died"), 1: RunError("the disk is full")})
