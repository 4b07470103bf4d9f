"""Several processes give the result of one."""

import sys

import pytest
import toys

SCRIPT = """
import sys
import torch
from linear import linear, truly_robust
from fnrobust import attacks, parallel
from fnrobust.evaluation import Stage, evaluate

model, x, y = linear(count=23)
radii, calls = torch.linspace(0.01, 0.05, 23), []
threat = attacks.linf(radii)
suite = [attacks.fgsm(threat), Stage("square", steps=5), Stage("apgd-t", steps=3, loss="margin")]
expected = evaluate(model, x, y, threat, suite)
assert torch.equal(expected.robust, truly_robust(model, x, y, radii.view(-1, 1, 1, 1)))

with parallel.join("cpu") as world:
    def cramped(z):
        calls.append(len(z))
        if world.rank == 1 and len(calls) > 25 and len(z) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return model(z)

    for attempt in ("first", "resumed"):
        options = {"batch_size": 16, "state": sys.argv[1], "world": world}
        found = evaluate(cramped, x, y, threat, suite, **options)
        assert torch.equal(found.broken_by, expected.broken_by)
        if world.rank == 0:
            torch.testing.assert_close(found.adversarial, expected.adversarial)
    fast = evaluate(model, x, y, attacks.linf(0.03), "fast", world=world)
    assert torch.equal(fast.robust, truly_robust(model, x, y, 0.03)) and len(fast.stages) == 6
    for options in ({"suite": "strong"}, {"suite": "clean", "minimum": True}):
        alone, shared = (
            evaluate(model, x, y, attacks.linf(0.03), budget=0.1, world=each, **options)
            for each in (None, world)
        )
        assert torch.equal(shared.robust, fast.robust) and shared.spending[:3] == alone.spending[:3]
        torch.testing.assert_close(shared.minimum_radii, alone.minimum_radii, rtol=2e-3, atol=0)
"""


@pytest.mark.slow
def test_two_processes_agree_with_one_though_one_runs_out_of_memory(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    launch = "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"
    meeting = "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"
    files = tmp_path / "script.py", tmp_path / "state"
    folder = toys.__file__.rpartition("toys.py")[0]
    assert "Out of memory" in toys.run(sys.executable, *launch, *meeting, *files, PYTHONPATH=folder)
