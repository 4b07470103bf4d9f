"""Inductor's Triton kernels, built for an H100. They cannot run here."""

import pytest
import tiny
import torch

from fnrobust import attacks, data, evaluation, optim, training, tree
from fnrobust.speed.compile import compiled

pytestmark = [pytest.mark.cuda, pytest.mark.slow]


def assert_built(programs, count):
    assert len(programs) >= count
    for program in programs:
        assert program.binaries and all(program.binaries) and not program.host_work


def test_work_on_the_host_is_seen_in_the_code(simulated):
    x = torch.ones(4, device="cuda")
    with simulated.building() as programs:
        compiled(lambda x: x.sin() * 2)(x)
        compiled(lambda x: x.sin() * x.cpu().cos().cuda())(x)
    assert_built(programs[:1], 1)
    assert programs[0].launches == 1 and programs[1].host_work


def test_a_step_with_one_of_everything_builds(simulated):
    augment = data.batch_augment(data.Augment(pad=1, flip=0.5, mixup=0.8, cutmix=1, erase=0.25), 5)

    def method(lr, eps, sigma):
        objective = training.adversarial(attacks.apgd(attacks.linf(eps), steps=2))
        parts = optim.adamw(lr), optim.arwp(sigma), None, optim.ema(0.9), augment
        return training.Method(objective, *parts)

    settings = {"compile": True, "channels_last": True, "precision": "bfloat16"}
    trainer, state = tiny.start(method, device="cuda", options={"donate": True}, **settings)
    with simulated.building() as programs:
        trainer.step(state, tree.map(torch.Tensor.cuda, tiny.batch()))
    assert_built(programs, 4)  # Augmentation, the attack's two passes, and the descent.
    assert sum(program.launches for program in programs) <= 90


def test_the_attacks_of_an_evaluation_build(simulated):
    module, x = tiny.module().eval(), tiny.batch(count=16).x
    suite = [evaluation.Stage(name, steps=12) for name in ("apgd-ce", "square")]
    with simulated.building() as programs:
        y, threat = module(x).argmax(1), attacks.linf(0.001)
        evaluation.evaluate(module.cuda(), x, y, threat, suite, compile=True)
    assert_built(programs, 4)  # The model's two passes, and the update of each attack.
    assert max(program.launches for program in programs) <= 8
