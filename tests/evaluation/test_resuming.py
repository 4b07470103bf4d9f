"""A journal is used only for the very evaluation that wrote it."""

import shutil
import sqlite3
from functools import partial
from pathlib import Path

import pytest
import torch
from linear import linear, truly_robust

from fnrobust import InputError, attacks
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.engine import journal as _journal

RELEASED = Path(__file__).with_name("released")  # Written by version 0.1.0. Never edit them.
THREAT = attacks.linf(0.03)
SUITE = [
    Stage("apgd-ce", steps=10, restarts=1),
    Stage("apgd-t", steps=10),
    Stage("fab-t", steps=5, targets=1),
]


def interrupt(*arguments, **options):
    def stop(now):
        if now.stage == "fab-t":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(*arguments, progress=stop, **options)


def finish(*arguments, **options):
    """The result, and the first stage that had work to do."""
    seen = []
    return evaluate(*arguments, progress=seen.append, **options), seen[0].stage if seen else None


def test_a_released_journal_resumes_and_then_guards_against_changed_code(tmp_path):
    model, x, y = linear()
    state = shutil.copy(RELEASED / "interrupted.sqlite", tmp_path)
    with pytest.raises(InputError, match="differs in: radius"):
        evaluate(model, x, y, attacks.linf(0.02), SUITE, state=state)
    assert Path(state).read_bytes() == (RELEASED / "interrupted.sqlite").read_bytes()
    result, first = finish(model, x, y, THREAT, SUITE, state=state, code=["a"])
    whole = evaluate(model, x, y, THREAT, SUITE)
    assert first == "fab-t" and torch.equal(result.robust, truly_robust(model, x, y, 0.03))
    assert torch.equal(result.broken_by, whole.broken_by)
    torch.testing.assert_close(result.adversarial, whole.adversarial)
    assert finish(model, x, y, THREAT, SUITE, state=state, code=["a"])[1] is None
    with pytest.raises(InputError, match="differs in: code"):
        evaluate(model, x, y, THREAT, SUITE, state=state, code=["b"])


def test_a_released_journal_cannot_vouch_for_an_attack_of_ones_own(tmp_path):
    model, x, y = linear()
    state, suite = shutil.copy(RELEASED / "own-attack.sqlite", tmp_path), [attacks.fgsm(THREAT)]
    result = evaluate(model, x, y, THREAT, suite, state=state)  # It recorded a feeble step.
    assert result.robust_correct == evaluate(model, x, y, THREAT, suite).robust_correct < 30


def test_a_state_under_a_subclass_resumes_though_its_class_then_held_more_methods(tmp_path):
    class TopHalf(attacks.Linf):
        def project(self, z, x):
            return torch.where(torch.arange(4)[:, None] < 2, super().project(z, x), x)

    arguments, stretch = (*linear(), TopHalf(0.03), SUITE), TopHalf.stretch
    del TopHalf.stretch
    TopHalf._region, TopHalf._confine = attacks.Linf.region_of, attacks.Linf.project_onto
    TopHalf.stretch = stretch
    interrupt(*arguments, state=tmp_path / "state")
    del TopHalf._region, TopHalf._confine
    assert finish(*arguments, state=tmp_path / "state")[1] == "fab-t"


CHANGES = {
    "rounding": lambda model, z: model((z * 255).round() / 255),
    "gradient": lambda model, z: model(2 * z.detach() - z),
    "one image": lambda model, z: (
        model(z) + 0.1 * (z == linear()[1][33].mul(255).round() / 255).flatten(1).all(1, True)
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_computes_something_else_is_refused_or_starts_afresh(tmp_path, change):
    model, x, y = linear()
    arguments = (x * 255).round().byte(), y, THREAT, [*SUITE, Stage("square", steps=1)]
    for options in ({"state": tmp_path / "state"}, {"cache": tmp_path / "cache"}):
        interrupt(partial(CHANGES[change], model), *arguments, **options)
    with pytest.raises(InputError, match="differs in: model"):
        evaluate(model.forward, *arguments, state=tmp_path / "state")
    result, _ = finish(model.forward, *arguments, cache=tmp_path / "cache")
    assert torch.equal(result.robust, truly_robust(model, arguments[0] / 255, y, 0.03))
    assert not list((tmp_path / "cache").iterdir())


def test_a_randomised_model_resumes_and_another_threat_model_does_not(tmp_path):
    model, x, y = linear(count=8)
    options = {"state": tmp_path / "state"}

    def noisy(z):
        return model(z) + 0.001 * torch.randn(len(z), 5)

    interrupt(noisy, x, y, attacks.linf(torch.full((8,), 0.01)), SUITE, **options)
    assert finish(noisy, x, y, attacks.linf(torch.full((8,), 0.01)), SUITE, **options)[1] == "fab-t"
    for threat in (attacks.linf(0.01), attacks.linf(torch.linspace(0, 0.01, 8))):
        with pytest.raises(InputError, match=r"differs in: .*threat model"):
            evaluate(noisy, x, y, threat, SUITE, **options)


def by_closure(size):
    return lambda score, x, key: attacks.fgsm(THREAT, noise=0, step_size=size)(score, x, key)


def by_dictionary(size):
    settings = {"step_size": size}
    return lambda score, x, key: attacks.fgsm(THREAT, noise=0, **settings)(score, x, key)


def by_code(size):
    """The two agree on any small batch."""
    source = (
        f"lambda score, x, key: attack(score, x, key) if len(x) > {9 if size > 0.01 else 99} else x"
    )
    return eval(source, {"attack": attacks.fgsm(THREAT, noise=0)})


@pytest.mark.parametrize(
    "make", [by_closure, by_dictionary, by_code, lambda size: attacks.fgsm(THREAT, step_size=size)]
)
def test_a_changed_attack_is_run_again_and_an_unchanged_one_is_not(tmp_path, make):
    arguments, options = (*linear(), THREAT), {"state": tmp_path / "state"}
    feeble = evaluate(*arguments, [make(1e-4), SUITE[2]], **options)
    assert finish(*arguments, [make(1e-4), SUITE[2]], **options)[1] is None
    resumed = evaluate(*arguments, [make(0.06), SUITE[2]], **options)
    fresh = evaluate(*arguments, [make(0.06), SUITE[2]])
    assert torch.equal(resumed.broken_by, fresh.broken_by)
    assert fresh.stages[0].robust_correct < feeble.stages[0].robust_correct


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[content.index(b'"finds"') + 1] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "none": lambda path: None,
    "overwritten": lambda path: path.write_bytes(b"not a database" * 100),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:9000]),
    "one bit": flip_a_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_cache_is_replaced_and_a_damaged_state_file_is_kept(tmp_path, damage):
    arguments = *linear(), THREAT, SUITE
    interrupt(*arguments, cache=tmp_path / "cache")
    (path,) = (tmp_path / "cache").iterdir()
    DAMAGE[damage](path)
    if damage != "none":
        with pytest.raises(InputError, match=r"damaged|Cannot use"):
            evaluate(*arguments, state=path)
        assert path.exists()
    result, first = finish(*arguments, cache=tmp_path / "cache")
    assert first == ("fab-t" if damage == "none" else "clean") and not path.exists()
    assert torch.equal(result.robust, truly_robust(*linear(), 0.03))


@pytest.mark.parametrize("fault", ["no folder", "locked", "full"])
def test_a_cache_that_cannot_be_written_is_passed_by(tmp_path, monkeypatch, caplog, fault):
    arguments, cache = (*linear(), THREAT, SUITE), tmp_path / "cache"
    if fault == "no folder":
        cache.write_text("a file")
    elif fault == "locked":
        interrupt(*arguments, cache=cache)
        other = sqlite3.connect(next(cache.iterdir()), isolation_level=None)
        other.execute("BEGIN EXCLUSIVE")
    else:
        begin = _journal.Journal._lock_and_create

        def small(self, database):
            begin(self, database)
            database.execute("PRAGMA max_page_count = 1")

        monkeypatch.setattr(_journal.Journal, "_lock_and_create", small)
    assert torch.equal(evaluate(*arguments, cache=cache).robust, truly_robust(*linear(), 0.03))
    assert caplog.text.count("cannot be resumed") == 1
    if fault == "locked":
        other.close()
        assert list(cache.iterdir())
