"""What an attack gains, which decides whether it may run in a lower precision."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from fnrobust import attacks, models, optim, random, training

X, Y = 0.2 + 0.6 * random.uniform(random.key(0), (8, 1, 4, 4)), torch.arange(8) % 2
THREAT = attacks.linf(0.1)
PGD = attacks.pgd(THREAT, steps=2, step_size=0.2)
with random.forked(random.key(1)):
    LINEAR = nn.Sequential(nn.Flatten(), nn.Linear(16, 2)).requires_grad_()


def gains(objective, **options):
    method, sizes = training.Method(objective, optim.sgd(0.1)), training.Sizes(8, 2, (1, 4, 4), 8)
    execution = training.Execution(attack_precision="bfloat16", **options)
    trainer = training.make_trainer(models.functional(LINEAR), method, execution, sizes=sizes)
    batch = training.Batch(X, Y, position=torch.arange(8))
    return trainer.attack_gains(trainer.init(random.key(0)), batch).tolist()


@pytest.mark.parametrize("accumulate", [1, 2])
def test_the_gain_on_a_linear_model_is_the_closed_form(accumulate):
    weight = LINEAR[1].weight
    worst = X + 0.1 * (weight[1 - Y] - weight[Y]).sign().view_as(X)
    expected = (F.cross_entropy(LINEAR(worst), Y) - F.cross_entropy(LINEAR(X), Y)).item()
    lowered, exact = gains(training.adversarial(PGD), accumulate=accumulate)
    assert exact == pytest.approx(expected, rel=1e-4) and lowered == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize("objective", [training.trades, training.mart, training.fare])
def test_each_objective_is_measured_by_its_own_loss(objective):
    lowered, exact = gains(objective(PGD))
    assert exact > 0 and lowered == pytest.approx(exact, rel=0.2)


def test_without_an_attack_there_is_no_gain():
    assert gains(training.standard()) == [0, 0]
