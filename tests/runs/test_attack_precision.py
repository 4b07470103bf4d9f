"""`attack_precision=auto` measures, steps back for good, and resumes to the same bits."""

import numpy as np
import pytest
import toys
from toys import assert_same_run, interrupted_at, rows

from fnrobust.speed.quick.blocks import int8, mode
from fnrobust.training import _tuning

pytestmark = pytest.mark.skipif(not mode.are_built(), reason="needs AVX2 and a C++ compiler")


@pytest.fixture
def train(cli, tmp_path, monkeypatch):
    """A ViT of one block, for 3 epochs of 2 steps."""
    images, labels = toys.images(12, side=16)
    np.savez(tmp_path / "toy.npz", images=images, labels=labels)
    monkeypatch.setattr(_tuning, "cpu_has_bfloat16", lambda: False)
    small = {
        "model__name": "vit_tiny_patch16_224",
        "model__options": "{depth=1, patch_size=3}",
        "data__size": 15,
        "train__batch_size": 4,
        "train__epochs": 3,
        "validation__closing_images": 0,
    }

    def run(out, *more, **settings):
        flags = toys.flags(tmp_path / "toy.npz", tmp_path / out, **(small | settings))
        result = cli("train", *flags, *more)
        result.path = tmp_path / out
        return result

    return run


def precisions(run):
    return [row.get("attack_precision") for row in rows(run.path)]


def spoil_int8(monkeypatch):
    """Its gradients then point the wrong way."""
    monkeypatch.setattr(
        int8._PackedWeight, "backwards", property(lambda w: int8.Packed(-9 * w.floats))
    )


def test_int8_is_chosen_unasked_and_resumes_to_the_same_bits(train, monkeypatch):
    whole = train("whole")
    assert "Attack passes run in int8, which keeps" in whole.out, whole.err
    assert precisions(whole) == ["int8"] * 3
    with interrupted_at(monkeypatch, 3):
        assert train("cut").status == 130
    resumed = train("cut", "--resume")
    assert "int8, as before" in resumed.out
    assert_same_run(whole.path, resumed.path)
    assert_same_run(whole.path, train("named", execution__attack_precision="int8").path, 0)


def test_a_weak_attack_is_never_trained_with(train, monkeypatch):
    spoil_int8(monkeypatch)
    run = train("auto")
    assert "In int8 the attack keeps only" in run.out and precisions(run) == ["same"] * 3
    assert_same_run(run.path, train("float32", execution__attack_precision="same").path)


def test_stepping_back_at_a_validation_is_for_good(train, monkeypatch):
    with interrupted_at(monkeypatch, 1):
        train("run")
    with monkeypatch.context() as patch, interrupted_at(monkeypatch, 2):
        spoil_int8(patch)
        assert "float32 from here on" in train("run", "--resume").out
    assert precisions(train("run", "--resume")) == ["int8", "same", "same"]


def test_a_run_that_began_in_float32_stays_there(train, monkeypatch):
    with interrupted_at(monkeypatch, 1):
        train("run", execution__attack_precision="same")
    resumed = train("run", "--resume")
    assert resumed.status == 0 and precisions(resumed) == [None] * 3


def test_a_machine_without_the_kernels_goes_on_in_float32(train, monkeypatch):
    with interrupted_at(monkeypatch, 1):
        train("run")
    monkeypatch.setattr(mode, "are_built", lambda: False)
    resumed = train("run", "--resume")
    assert "cannot attack in int8" in resumed.out and precisions(resumed) == ["same"] * 3


@pytest.mark.parametrize(
    "settings",
    [{"execution__tuned": "false"}, {"model__name": "small_cnn", "model__options": "{}"}],
    ids=str,
)
def test_int8_is_refused_where_it_would_not_act(train, settings):
    run = train("run", execution__attack_precision="int8", **settings)
    assert run.status == 2 and "int8" in run.err


def test_an_evaluation_searches_in_int8_or_refuses(train, cli, trained, monkeypatch):
    run, products, product = train("run", train__epochs=1), [], int8.Packed.product
    monkeypatch.setattr(int8.Packed, "product", lambda *a: products.append(1) or product(*a))
    flags = "--suite=pgd", "--limit=2", "--precision=int8", "--device=cpu"
    result = cli("evaluate", run.path, *flags)
    assert result.status == 0 and "searched in int8" in result.out and products, result.err
    refused = cli("evaluate", trained, *flags)
    assert refused.status == 2 and "such as a ViT" in refused.err
