import numpy as np
import toys
from toys import assert_same_run, interrupted_at

from fnrobust.speed.quick.kernels import winograd


def test_a_recipe_takes_the_tuned_path_unasked_and_resumes_to_the_same_bits(
    cli, tmp_path, monkeypatch
):
    images, labels = toys.images(24, side=16)
    np.savez(tmp_path / "toy.npz", images=images, labels=labels)
    kernels, call = set(), winograd.call
    monkeypatch.setattr(winograd, "call", lambda name, *a: kernels.add(name) or call(name, *a))

    def train(out, *more):
        small = {"model__name": "wrn_16_4", "model__options": "{width=1}", "attack__steps": 2}
        flags = toys.flags(tmp_path / "toy.npz", tmp_path / out, train__batch_size=8, **small)
        return cli("train", "cifar10-pgd", *flags, *more)

    whole = train("whole")
    assert whole.status == 0 and "Using tuned convolutions" in whole.out, whole.err
    assert kernels == {"forward", "input_gradient", "weight_gradient"}
    with interrupted_at(monkeypatch, 3):
        assert train("cut").status == 130
    assert train("cut", "--resume").status == 0
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
