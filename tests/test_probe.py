import json

import pytest
import torch

from fnrobust import probe

CPU = torch.device("cpu")


def scaled_noise(factor):
    return lambda: {"large": [probe.sketch(factor * torch.rand(1000))], "fixed": [torch.ones(2)]}


def stored(run):
    return json.loads(json.dumps(probe.outputs_of(run, CPU)))


@pytest.mark.parametrize(("factor", "names"), [(1, []), (1.0005, []), (1.002, ["large"])])
def test_a_change_beyond_the_tolerance_is_named(factor, names):
    generator = torch.get_rng_state()
    before = stored(scaled_noise(1))
    assert probe.changed(before, scaled_noise(factor), CPU, tolerance=1e-3) == names
    assert torch.equal(generator, torch.get_rng_state())


def test_a_sketch_tells_apart_tensors_of_one_norm():
    values = torch.arange(100.0)
    assert not torch.allclose(probe.sketch(values), probe.sketch(values.flip(0)), rtol=0.01)


def test_code_that_fails_or_does_not_repeat_itself_is_not_compared():
    before, counter = stored(scaled_noise(1)), iter(range(2, 10))
    assert probe.changed(before, lambda: 1 / 0, CPU, tolerance=1e-3) == []
    assert probe.changed(before, lambda: scaled_noise(next(counter))(), CPU, tolerance=1e-3) == []
