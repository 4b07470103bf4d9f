import math
import typing

import numpy as np
import pytest
import timm.scheduler
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from torch.optim import lr_scheduler

from fnrobust import InputError, optim
from fnrobust.optim import RateSchedule


def optimiser(lr):
    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=lr)


def rates_of_timm(scores=None, **options):
    sgd = optimiser(0.5)
    scheduler, epochs = timm.scheduler.create_scheduler_v2(
        sgd, warmup_epochs=5, warmup_lr=1e-4, min_lr=1e-5, **options
    )
    rates = []
    for epoch in range(epochs):
        rates.append(sgd.param_groups[0]["lr"])
        scheduler.step(epoch + 1, scores[epoch] if scores else None)
    return rates


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"sched": "cosine", "num_epochs": 90, "cooldown_epochs": 10}, {"cooldown": 0.1}),
        ({"sched": "cosine", "num_epochs": 100, "k_decay": 2}, {"time_power": 2}),
        (
            {"sched": "cosine", "num_epochs": 30, "cycle_limit": 3, "cycle_decay": 0.5,
             "cooldown_epochs": 10},
            {"cycles": 3, "cooldown": 0.1},
        ),
        (
            {"sched": "cosine", "num_epochs": 25, "cycle_limit": 2, "cycle_mul": 3,
             "cycle_decay": 0.1},
            {"cycles": 2, "cycle_growth": 3, "cycle_decay": 0.1},
        ),
        ({"sched": "tanh", "num_epochs": 100}, {"shape": "tanh"}),
        (
{"sched": "poly", "num_epochs": 100, "decay_rate": 2}, {"shape": "polynomial", "power": 2},),
        ({"sched": "step", "num_epochs": 100, "decay_epochs": 30}, {"shape": "step"}),
        (
            {"sched": "multistep", "num_epochs": 100, "decay_milestones": [30, 60]},
            {"shape": "multistep", "milestones": (0.29, 0.59)},
        ),
    ],
)  # fmt: skip
def test_rates_match_timm(theirs, ours):
    schedule = RateSchedule(
        advance="epoch", warmup=0.05, warmup_rate=1e-4, floor=1e-5, overlap_warmup=True, **ours
    )
    rate, expected = schedule.build(0.5, 100, 7), rates_of_timm(**theirs)
    assert [rate(7 * epoch) for epoch in range(100)] == approx(expected)
    assert [rate(7 * epoch + 6) for epoch in range(100)] == approx(expected)


def test_plateau_matches_timm_and_ignores_the_future():
    scores = [min(epoch, 12) + (epoch > 40) + 1.0 for epoch in range(100)]
    schedule = RateSchedule(
        shape="plateau", advance="epoch", warmup=0.05, warmup_rate=1e-4, floor=1e-5
    )
    rate = schedule.build(0.5, 100, 3)
    expected = rates_of_timm(scores, sched="plateau", num_epochs=100, plateau_mode="max")
    assert len(set(expected[5:])) > 4
    assert [rate(3 * epoch, scores) for epoch in range(100)] == approx(expected)


def test_plateau_takes_negated_losses_and_epochs_without_validation():
    rate = RateSchedule(shape="plateau", patience=2).build(1.0, 10, 1)
    assert rate(5, [-3.0, None, -2.0, None, -1.0]) == 1
    assert rate(4, [-3.0, None, -3.0, None]) == 1
    assert rate(5, [-3.0, None, -3.0, None, -3.0]) == approx(0.1)


@pytest.mark.parametrize("shape", ["cosine", "linear", "step"])
def test_interpolated_rates_of_singh_et_al(shape):
    def whole(e):
        if shape == "step":
            return 0.1 ** (e // 30) if e < 100 else 0
        if shape == "linear" or e <= 10:
            return np.interp(e, [0, 10, 100], [1e-4, 1, 0])
        return 5e-6 + (1 - 5e-6) * (1 + math.cos(math.pi * (e - 10) / 90)) / 2

    rate = RateSchedule(
        shape=shape,
        advance="interpolated",
        warmup=0 if shape == "step" else 0.1,
        warmup_factor=1e-4,
        floor=5e-6 if shape == "cosine" else 0,
    ).build(1.0, 100, 4)
    expected = np.interp(np.arange(400) / 4, range(101), [whole(e) for e in range(101)])
    assert [rate(step) for step in range(400)] == approx(expected)


@pytest.mark.parametrize(
    ("ours", "stride", "theirs"),
    [
        ({}, 1, lambda o: lr_scheduler.CosineAnnealingLR(o, 80)),
        ({"advance": "half-epoch"}, 2, lambda o: lr_scheduler.CosineAnnealingLR(o, 40)),
        ({"shape": "multistep"}, 1, lambda o: lr_scheduler.MultiStepLR(o, [40, 60])),
        ({"shape": "exponential", "factor": 0.9}, 4, lambda o: lr_scheduler.ExponentialLR(o, 0.9)),
        (
            {"shape": "linear", "warmup": 0.5},
            1,
            lambda o: lr_scheduler.CyclicLR(o, 0, 0.2, 40, cycle_momentum=False),
        ),
        (
            {"advance": "epoch", "warmup": 0.25, "warmup_shape": "constant", "warmup_factor": 0.01},
            4,
            lambda o: lr_scheduler.SequentialLR(
                o, [lr_scheduler.ConstantLR(o, 0.01, 5), lr_scheduler.CosineAnnealingLR(o, 15)], [5]
            ),
        ),
    ],
)
def test_rates_match_torch(ours, stride, theirs):
    rate, sgd = RateSchedule(**ours).build(0.2, 20, 4), optimiser(0.2)
    scheduler = theirs(sgd)
    for step in range(0, 80, stride):
        assert rate(step) == approx(sgd.param_groups[0]["lr"])
        sgd.step()
        scheduler.step()


def test_noise_is_bounded_confined_and_set_by_the_seed():
    def rates(seed):
        rate = RateSchedule(shape="constant", noise=(0.1, 0.9)).build(1.0, 500, 2, seed)
        assert rate(200) == rate(201)
        return np.array([rate(2 * epoch) for epoch in range(500)]) - 1

    noise = rates(0)
    assert not noise[:50].any() and not noise[450:].any()
    assert 0.6 < abs(noise).max() < 0.67
    assert noise[50:450].std() == approx(0.375, abs=0.03)  # That of N(0, 1) cut off at ±0.67.
    assert (noise == rates(0)).all() and (noise != rates(1))[50:450].all()


@given(
    shape=st.sampled_from(typing.get_args(typing.get_type_hints(RateSchedule)["shape"])),
    advance=st.sampled_from(["step", "epoch", "half-epoch", "interpolated"]),
    warmup=st.sampled_from([0, 0.01, 0.5]),
    cooldown=st.sampled_from([0, 0.5]),
    overlap=st.booleans(),
    epochs=st.integers(0, 4),
    steps=st.integers(1, 5),
)
def test_very_short_runs_have_rates_in_range(
    shape, advance, warmup, cooldown, overlap, epochs, steps
):
    rate = RateSchedule(
        shape=shape, advance=advance, warmup=warmup, cooldown=cooldown, overlap_warmup=overlap
    ).build(0.1, epochs, steps)
    assert all(0 <= rate(step) <= 0.1 for step in range(epochs * steps + 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": "cosin"}, "Did you mean 'cosine'"),
        ({"warmup": 5}, "warmup, a fraction of the run"),
        ({"shape": "multistep", "milestones": (100, 150)}, "milestones, a fraction of the run"),
        ({"milestones": (0.3,)}, "no effect on the shape 'cosine'"),
        ({"warmup": 0.6, "cooldown": 0.6}, "warmup \\+ schedule.cooldown"),
        ({"noise": (0.5,)}, "a start and a later end"),
        ({"floor": 1.0}, "above the learning rate"),
    ],
)
def test_bad_schedules_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        RateSchedule(**options).build(0.1, 10, 10)


def test_the_radius_rises_by_epoch_and_without_a_jump():
    def radii(shape, zero):
        radius = optim.radius_schedule(8, shape, steps_per_epoch=3, ramp_epochs=4, zero_epochs=zero)
        return [radius(3 * epoch + 2) for epoch in range(6)]

    assert radii("linear", 0) == [0, 2, 4, 6, 8, 8]
    assert radii("linear", 2) == [0, 0, 0, 4, 8, 8]
    assert radii("linear", 4) == [0, 0, 0, 0, 8, 8]
    assert radii("sine", 1) == approx([0, 0, 2, 6, 8, 8])
    assert radii("constant", 2) == [8] * 6
    with pytest.raises(InputError, match="zero_epochs"):
        radii("linear", 5)


def test_the_noise_level_rises_from_an_explicit_start():
    sigma = optim.noise_schedule(0.001, 0.011, steps=6)
    assert [sigma(t) for t in (0, 2, 3, 6, 9)] == approx([0.001, 0.0035, 0.006, 0.011, 0.011])
    assert [optim.noise_schedule(2, 2, steps=6, delay=2)(t) for t in range(4)] == [0, 0, 2, 2]


def test_ema_variants():
    def decays(decay, kind, **options):
        at = optim.ema_schedule(decay, kind, epochs=10, steps_per_epoch=5, batch_size=8, **options)
        return [at(step) for step in range(10)]

    assert decays(0.9, "constant") == [0.9] * 10
    assert decays(0.3, "ramp", warmup_steps=5) == approx([0] * 5 + [0.1, 2 / 11, 0.25, 0.3, 0.3])
    d = 1 - 0.01 * 8 * 2 / 10
    assert decays(0.99, "scaled", every=2) == approx([0, 1, d, 1, d, d, 1, d, 1, d])
    assert decays(0.99, "scaled", every=2, warmup_steps=5) == approx([0, 1, 0, 1, 0, 0, 1, d, 1, d])


def test_rates_scale_with_the_batch():
    assert optim.scale_rate(0.1, 8192) == approx(3.2)
    assert optim.scale_rate(2e-4, 2048, base_batch_size=512, optimiser="AdamW") == approx(4e-4)
    assert optim.scale_rate(0.1, 1024, optimiser="lamb", power=1) == approx(0.4)
