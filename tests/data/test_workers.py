import multiprocessing
import os
import signal
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
import toys
from PIL import Image

from fnrobust import RunError, data
from fnrobust.parallel import World

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="workers are forked only on Linux")

AUGMENT = data.Augment(policy="randaugment", pad=1)


def loader(workers=2, source=None):
    return data.Loader(source or data.arrays(*toys.images(64)), 8, augment=AUGMENT, workers=workers)


def children():
    return {child.pid for child in multiprocessing.active_children()}


def images(batches):
    return torch.cat([batch.x for batch in list(batches)])


def test_processes_give_the_batches_of_a_thread_and_end_with_the_generator():
    before, batches = children(), loader().batches(0, 40)
    first = next(batches)
    assert len(children() - before) == 2
    assert torch.equal(torch.cat([first.x, images(batches)]), images(loader(0).batches(0, 40)))
    assert children() == before


def test_kept_workers_serve_one_generator_after_another_and_two_at_once():
    before, kept, expected = children(), loader(), images(loader(0).batches(0, 20))
    with kept.keep_workers():
        abandoned = kept.batches(11, 40)
        next(abandoned), abandoned.close()
        workers = children() - before
        assert torch.equal(images(kept.batches(0, 20)), expected) and children() - before == workers
        a, b = zip(*zip(kept.batches(0, 10), kept.batches(10, 20), strict=True), strict=True)
        assert torch.equal(images(a + b), expected)
    assert len(workers) == 2 and children() == before


def test_a_read_of_the_users_own_stays_in_this_process():
    seen = set()

    def read(i):
        seen.add(threading.current_thread().name)
        return Image.new("L", (4, 4))

    source = data.Source(name="own", labels=toys.images(16)[1], classes=("a", "b", "c"), read=read)
    images(loader(source=source).batches())
    assert any(name.startswith("fnrobust-data") for name in seen)


def test_a_dead_worker_is_an_error():
    before, batches = children(), loader().batches(0, 10**6)
    for _ in range(100):
        next(batches)
    os.kill(max(children() - before), signal.SIGKILL)
    with pytest.raises(RunError, match="has died"):
        images(batches)
    assert children() == before


SCRIPT = """
import multiprocessing, os, signal, sys, numpy as np
from fnrobust import data
signal.signal(signal.SIGTERM, lambda *_: None), signal.signal(signal.SIGINT, lambda *_: None)
os.setpgid(0, 0)
source = data.arrays(np.zeros((64, 8, 8), np.uint8), np.arange(64) % 2)
batches = data.Loader(source, 8, augment=data.Augment(policy="augmix"), workers=2).batches(0, 10**9)
for step, _ in enumerate(batches):
    if step in (100, 101):
        os.killpg(0, signal.SIGTERM if step == 100 else signal.SIGINT)
    if step == 300:
        print(*[child.pid for child in multiprocessing.active_children()], flush=True)
        if sys.argv[1] == "exit":
            break
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.slow
@pytest.mark.parametrize("end", ["kill", "exit"])
def test_workers_need_no_main_guard_survive_the_groups_signals_and_never_outlive_it(tmp_path, end):
    (tmp_path / "script.py").write_text(SCRIPT)
    with toys.started(sys.executable, tmp_path / "script.py", end) as process:
        workers = [int(pid) for pid in process.stdout.readline().split()]
        assert len(workers) == 2
        if end == "kill":
            process.kill()
        assert process.wait(120) == (-signal.SIGKILL if end == "kill" else 0)
    deadline = time.monotonic() + 60
    while any(map(is_running, workers)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(is_running, workers))


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["resident", "processes", "floats", "iterable"])
def test_batches_on_a_gpu_are_those_on_the_cpu(kind):
    x, y = toys.images(64)
    given = (x / 255, y) if kind == "floats" else (x, y)
    if kind == "iterable":
        given = torch.utils.data.DataLoader([given], batch_size=None)
    source, gpu = data.open_data(given, val=(x, y)).train, World(device=torch.device("cuda", 0))
    own = data.Loader(source, 8, augment=AUGMENT if kind == "processes" else None, workers=2)
    ours, expected = (list(own.batches(0, 10, w, positions=True)) for w in (gpu, World()))
    assert all(t is None or t.is_cuda for batch in ours for t in batch)
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_device=False)
