import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fnrobust import attacks, evaluation, random
from fnrobust.attacks.budget import Budget
from fnrobust.evaluation.search.runner import RunBatch, Runner, Task
from fnrobust.searches import completed

THREATS = {"linf": 0.02, "l2": 0.2, "l1": 1.0, "l0": 1, "patch": 2}
WEIGHTS = random.normal(random.key(0), (4, 192)).double()


class Counted:
    """A model whose bits do not depend on the batch, and that notes the size of each pass."""

    def __init__(self):
        self.sizes = []

    def __call__(self, z):
        self.sizes.append(len(z))
        return (z.flatten(1)[:, None] * WEIGHTS).sum(2).float()


@pytest.mark.parametrize("norm", THREATS)
@settings(max_examples=4)
@given(count=st.integers(1, 5), queries=st.integers(1, 60), room=st.integers(1, 40))
def test_looking_ahead_makes_the_search_that_single_steps_make(norm, count, queries, room):
    x, eps = random.uniform(random.key(1), (count, 3, 8, 8)), THREATS[norm]
    search = attacks.ATTACKS["square"].search(
        attacks.threat_model(norm, eps), Budget(x, queries, 4)
    )
    state = search.start(x, random.split(random.key(2), count))
    start = RunBatch(Counted()(x).argmax(1), None, state, torch.zeros(count))
    task, model = Task(search, attacks.margin), Counted()
    single = Runner(Counted()).advance(task, start, search.iterations, room)
    ahead = Runner(model, looks_ahead=True).advance(task, start, search.iterations, room)
    torch.testing.assert_close(ahead, single, rtol=0, atol=1e-6)
    assert max(model.sizes) <= max(room, count) and (ahead.state.best != x).any()


def test_the_last_few_examples_take_fewer_passes_than_queries():
    x, model = random.uniform(random.key(1), (2, 3, 8, 8)), Counted()
    square = [evaluation.Stage("square", steps=600, restarts=1)]
    result = evaluation.evaluate(model, x, model(x).argmax(1), attacks.linf(1e-4), square)
    assert result.robust_correct == 2 and result.stages[0].forward_passes == 2 * 601
    assert len(model.sizes) < 300


@pytest.mark.slow
def test_compiled_updates_make_the_search_that_plain_ones_make(monkeypatch):
    """The compiler must take each update whole. Its code generation is left out, for speed."""

    @functools.cache
    def traced(function, kind):
        return torch.compile(function, backend="eager", fullgraph=True)

    monkeypatch.setattr("fnrobust.evaluation.search.runner._compiling._compiled", traced)
    x = random.uniform(random.key(1), (3, 3, 8, 8))

    def model(z):
        return z.flatten(1) @ WEIGHTS.float().T

    for name, norm in (("square", "l2"), ("square", "patch"), ("anneal", "linf"), ("greedy", "l0")):
        torch.compiler.reset()
        threat = attacks.threat_model(norm, THREATS[norm])
        search = completed(attacks.ATTACKS[name].search(threat, Budget(x, 64, 4)))
        state = search.start(x, random.split(random.key(2), 3))
        start = RunBatch(model(x).argmax(1), None, state, torch.zeros(3))
        task, iterations = Task(search, attacks.margin), search.iterations[:13]
        found = Runner(model, compile=True, required=True).advance(task, start, iterations, 3)
        torch.testing.assert_close(found, Runner(model).advance(task, start, iterations, 3))
