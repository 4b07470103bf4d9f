import pytest
import torch
from linear import linear, truly_robust

from fnrobust import InputError
from fnrobust.compat import AutoAttack


def test_a_script_for_autoattack_gets_the_closed_form(tmp_path, capsys):
    model, x, y = linear(10)
    adversary = AutoAttack(model, norm="Linf", eps=0.03, device="cpu", log_path=tmp_path / "log")
    adversary.attacks_to_run = ["apgd-ce", "apgd-t"]
    adversary.apgd.n_iter = adversary.apgd_targeted.n_iter = 5
    adversary.apgd.n_restarts, adversary.apgd.verbose, adversary.seed = 2, True, 3
    x_adv, y_adv = adversary.run_standard_evaluation(x, y, bs=250, return_labels=True)
    truth = truly_robust(model, x, y, 0.03)
    assert torch.equal(y_adv, model(x_adv).argmax(1)) and torch.equal(y_adv == y, truth)
    assert torch.equal(x_adv[truth], x[truth]) and (x_adv - x).abs().max() <= 0.03
    budgets = [stage.budget for stage in adversary.result.stages]
    assert budgets == ["5 steps, 2 restarts", "5 steps, 9 targets"]
    assert adversary.result.seed == 3 and not adversary.result.autoattack
    assert adversary.clean_accuracy(x, y) == 0.9
    assert adversary.clean_accuracy(x_adv, y, bs=7) == truth.sum().item() / 40
    printed = capsys.readouterr().out
    assert f"robust accuracy: {truth.float().mean():.2%}" in printed
    assert printed == (tmp_path / "log").read_text()


@pytest.mark.parametrize("version", ["standard", "plus", "rand"])
@pytest.mark.parametrize("norm", ["Linf", "L1"])
def test_a_version_keeps_its_budgets_when_its_attacks_are_listed(version, norm, capsys):
    model, x, _ = linear(10, count=2)
    y, adversary = model(x).argmin(1), AutoAttack(model, norm, 0.1, verbose=False, version=version)
    assert torch.equal(adversary.run_standard_evaluation(x, y), x)
    published = adversary.result
    adversary.attacks_to_run = adversary.attacks_to_run[::-1]
    adversary.run_standard_evaluation(x, y)
    assert published.title == f"AutoAttack ({version})" and not capsys.readouterr().out
    assert [s[:2] for s in adversary.result.stages[::-1]] == [s[:2] for s in published.stages]


def test_individual_attacks_each_get_all_the_images():
    model, x, y = linear(2)
    adversary = AutoAttack(model, eps=0.12, version="custom", attacks_to_run=["apgd-ce", "fab"])
    adversary.apgd.n_iter, adversary.fab.n_iter, adversary.fab.n_restarts = 2, 12, 1
    found = adversary.run_standard_evaluation_individual(x, y)
    assert list(found) == ["apgd-ce", "fab"] and not torch.equal(*found.values())
    for x_adv in found.values():
        assert torch.equal(model(x_adv).argmax(1) == y, truly_robust(model, x, y, 0.12))


def test_what_would_not_act_is_refused():
    model, x, y = linear()
    with pytest.raises(InputError, match="Did you mean 'n_restarts'"):
        AutoAttack(model).apgd.restarts = 2
    with pytest.raises(InputError, match="version='custom'"):
        AutoAttack(model, attacks_to_run=["square"])
    with pytest.raises(InputError, match="Set attacks_to_run"):
        AutoAttack(model, version="custom").run_standard_evaluation(x, y)
    with pytest.raises(InputError, match="8/255"):
        AutoAttack(model, eps=8)
