"""The strong suite and minimum radii, against closed forms."""

import copy
import math

import pytest
import torch
from linear import linear
from torch import nn
from torch.utils.checkpoint import checkpoint

from fnrobust import InputError, attacks, random
from fnrobust.evaluation import Stage, evaluate
from fnrobust.evaluation.suites import fast, minimum
from fnrobust.searches import can_soften

NORMS = {"linf": 0.03, "l2": 0.2, "l1": 0.8}
SMALL = {"budget": 0.04}


@torch.no_grad()
def true_radii(model, x, y, norm):
    """The distance to the nearest boundary within the box.

    The shortest move at each length is a function of one level, which is found by bisection.
    """
    weight, bias = model[1].weight.double(), model[1].bias.double()
    x = x.flatten(1).double()[:, None]
    slope = weight - weight[y, None]
    gap = -((slope * x).sum(2) + bias - bias[y, None])
    room, slope = torch.where(slope > 0, 1 - x, x), slope.abs()
    ordered = slope.argsort(dim=2, descending=True)
    before = (room.gather(2, ordered).cumsum(2) - room.gather(2, ordered)).gather(
        2, ordered.argsort()
    )
    move = {
        "linf": lambda level: room.minimum(level),
        "l2": lambda level: room.minimum(level * slope),
        "l1": lambda level: room.minimum((level - before).relu()),
    }[norm]
    low, high = torch.zeros_like(gap), torch.full_like(gap, 1e5)
    for _ in range(70):
        middle = (low + high) / 2
        enough = (move(middle[..., None]) * slope).sum(2) >= gap
        low, high = torch.where(enough, low, middle), torch.where(enough, middle, high)
    radii = move(high[..., None]).norm({"linf": math.inf, "l2": 2, "l1": 1}[norm], 2)
    radii[(room * slope).sum(2) < gap] = math.inf
    radii = radii.scatter(1, y[:, None], math.inf).amin(1)
    return torch.where((gap < 0).any(1), 0.0, radii)


@pytest.mark.parametrize("norm", NORMS)
def test_the_strong_suite_gives_a_linear_model_its_true_count(norm):
    model, x, y = linear()
    threat, seen = attacks.threat_model(norm, NORMS[norm]), []
    result = evaluate(model, x, y, threat, "strong", progress=seen.append, **SMALL)
    assert torch.equal(result.robust, true_radii(model, x, y, norm) > threat.eps)
    assert 0 < result.robust_correct < result.clean_correct
    assert not result.autoattack and not any("masking" in each for each in result.warnings)
    assert {now.stage for now in seen} == {
        "clean",
        "apgd-ce",
        "anneal",
        "apgd-t",
        "fab-t",
        "square",
    }
    passes, counts = zip(*result.spending, strict=True)
    assert list(passes) == sorted(set(passes)) and counts[0] == result.clean_correct
    assert list(counts[1:]) == [stage.robust_correct for stage in result.stages]


@pytest.mark.parametrize("norm", NORMS)
def test_annealing_alone_gives_a_linear_model_its_true_count(norm):
    model, x, y = linear()
    threat = attacks.threat_model(norm, NORMS[norm])
    result = evaluate(model, x, y, threat, Stage("anneal", steps=60))
    assert torch.equal(result.robust, true_radii(model, x, y, norm) > threat.eps)


@pytest.mark.parametrize(
    ("norm", "classes", "seed"),
    [("linf", 10, 0), ("l2", 10, 0), ("l2", 2, 0), *(("l1", 10, seed) for seed in range(3))],
)
def test_minimum_radii_are_within_a_hundredth_of_the_truth_and_never_below(norm, classes, seed):
    model, x, y = linear(classes)
    threat, seen = attacks.threat_model(norm, NORMS[norm]), []
    result = evaluate(model, x, y, threat, "clean", minimum=True, seed=seed, progress=seen.append)
    found, truth = result.minimum_radii, true_radii(model, x, y, norm)
    assert (found >= truth).all() and (found <= 1.01 * truth).all()
    assert result.median_radius == pytest.approx(float(truth.quantile(0.5)), rel=0.01)
    assert torch.equal(result.robust, found > threat.eps) and result.suite == "minimum"
    ends = [now.robust_correct for now in seen if now.stage == "minimum" and now.done == 1]
    assert ends == [stage.robust_correct for stage in result.stages[:3]] and not result.warnings
    rows, z = list(result.nearest), torch.stack(list(result.nearest.values()))
    assert len(rows) == result.clean_correct and (model(z).argmax(1) != y[rows]).all()
    assert torch.equal(threat.size(z.double() - x[rows].double()), found[rows])
    assert z.min() >= 0 and z.max() <= 1
    assert list(result.adversarial) == [i for i in rows if found[i] <= threat.eps]


def test_minimum_radii_serve_a_curve_and_are_infinite_where_nothing_fools():
    model, x, y = linear()
    options = {"minimum": True, "radii": [0, 0.06], "budget": 0.2}
    result = evaluate(model, x, y, attacks.linf(0.03), "pgd", **options)
    assert len({each.robust_correct for each in result.curve}) == 3
    for each in result.curve:
        assert torch.equal(each.robust, result.minimum_radii > each.radius)
    model[1].bias.data[0] = 100
    result = evaluate(model, x, y, attacks.linf(0.03), "clean", minimum=True, **SMALL)
    assert torch.equal(result.minimum_radii, torch.where(y == 0, math.inf, 0.0).double())


def test_a_search_in_bfloat16_cannot_report_a_radius_below_the_truth():
    model, x, y = linear()
    options = {"minimum": True, "precision": "bfloat16", "budget": 0.2}
    found = evaluate(model, x, y, attacks.l2(1.0), "clean", **options).minimum_radii
    truth = true_radii(model, x, y, "l2")
    assert (found >= truth).all() and (found <= 1.1 * truth + 0.01).all()


@pytest.mark.slow
def test_the_budget_scales_the_passes():
    model, x, y = linear()
    spent = [
        evaluate(model, x, y, attacks.linf(0.03), "strong", budget=budget).spending[-1][0]
        for budget in (0.04, 0.36)
    ]
    assert 3 < spent[1] / spent[0] < 12


def test_a_dead_relu_does_not_hide_the_way():
    """The rival's logit rises only once the mean pixel is past 0.59, where no random start is."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2), nn.ReLU(inplace=True), nn.Linear(2, 2))
    weights = torch.eye(2)[:, :1].expand(2, 64) / 64, torch.tensor([-0.59, 0.1])
    weights += torch.tensor([[0.0, 1], [100, 0]]), torch.zeros(2)
    model.load_state_dict(dict(zip(model.state_dict(), weights, strict=True)))
    x, y, threat = torch.full((6, 1, 8, 8), 0.5), torch.zeros(6).long(), attacks.linf(0.1)
    stages = evaluate(model, x, y, threat, Stage("apgd-ce", restarts=1)).stages
    assert [(stage.name, stage.robust_correct) for stage in stages] == [
        ("apgd-ce", 6),
        ("anneal", 0),
    ]


def thresholding(z):
    """The rival wins once the first pixel nears 0.9. Until 0.85 the gradient leads elsewhere."""
    pixels = z.flatten(1)
    units = torch.relu(torch.cat([pixels[:, :1] - 0.85, 0.3 + 0 * pixels[:, :3]], 1))
    rival = 20 * units[:, :1] + pixels[:, 1:].mean(1, keepdim=True)
    return torch.cat([torch.full_like(rival, 1.5), rival], 1)


def test_a_flat_gradient_hides_no_image_from_the_strong_suite_or_the_minimum_radii():
    x, y, threat = torch.full((4, 1, 16, 16), 0.5), torch.zeros(4).long(), attacks.l2(1.0)
    x[:, 0, 0, 0] = torch.linspace(0, 0.03, 4)
    assert evaluate(thresholding, x, y, threat, "strong").robust_correct == 0
    radii = evaluate(thresholding, x, y, threat, "clean", minimum=True, budget=0.5).minimum_radii
    torch.testing.assert_close(radii.float(), 0.9 - x[:, 0, 0, 0], rtol=0.02, atol=0)


def test_an_image_gets_the_runs_that_it_would_get_alone_wherever_it_stands():
    model, x, y = linear(count=8)
    threat, seen = attacks.linf(0.03), []
    radii = true_radii(model, x, y, "linf")
    nearest = int(torch.where(radii > threat.eps, radii, math.inf).argmin())

    def queries(rows):
        seen.clear()

        def watched(z):
            seen.append(z.detach())
            return model(z)

        evaluate(watched, x[rows], y[rows], threat, Stage("pgd", steps=1))
        inspected = len(seen)
        seen.clear()
        evaluate(watched, x[rows], y[rows], threat, "strong", budget=0.01)
        return torch.cat(seen[inspected:]).flatten(1)

    alone = queries([nearest])
    together = queries([*(i for i in range(8) if i != nearest), nearest])
    distances = torch.cdist(alone, together, p=math.inf).amin(1)
    assert len(alone) > 50 and (distances < 1e-5).float().mean() > 0.98


@torch.no_grad()
def test_minimum_radii_under_l0_are_the_fewest_pixels_that_fool_a_linear_model():
    model, x, y = linear(count=12)
    slope = (model[1].weight - model[1].weight[y, None]).unflatten(2, x.shape[1:])
    gains = torch.maximum(slope * (1 - x[:, None]), -slope * x[:, None]).sum(2).flatten(2)
    logits = model(x)
    gap = logits.gather(1, y[:, None]) - logits
    needed = (gains.sort(descending=True).values.cumsum(2) <= gap[..., None]).sum(2) + 1
    truth = torch.where((gap < 0).any(1), 0, needed.amin(1))
    result = evaluate(model, x, y, attacks.l0(1), "clean", minimum=True, budget=0.2)
    assert torch.equal(result.minimum_radii, truth.double()) and truth.max() > 1
    assert torch.equal(result.robust, truth > 1)


def test_the_fast_suite_reaches_further_while_wider_gaps_fall():
    """The first two images fall, and each fall doubles the reach from its own gap."""
    reached = []

    class Cascade:
        standing = torch.arange(5)

        def survivors(self):
            return self.standing

        def stands(self, examples):
            return torch.isin(examples, self.standing)

        def run(self, plan, example, target, budget):
            reached.append(example.tolist())
            self.standing = self.standing[~torch.isin(self.standing, example[example < 2])]

    gaps = torch.tensor([[0.15], [0.28], [0.5], [0.6], [9.0]])
    reach = fast._attack_hopeful_targets(Cascade(), minimum.PLAN, gaps, 0.2)
    assert reached == [[0], [1], [2]] and reach == pytest.approx(0.56)


@pytest.mark.slow
def test_rounding_is_seen_through_and_any_other_mask_is_left_to_square():
    model, x, y = linear()
    threat, x = attacks.linf(8 / 255), (255 * x).round() / 255
    truth = true_radii(model, x, y, "linf") > threat.eps
    rounded = evaluate(
        lambda z: model((255 * z).round() / 255), x, y, threat, Stage("anneal", steps=40)
    )
    assert torch.equal(rounded.robust, truth)
    hidden = evaluate(lambda z: model(z.detach()), x, y, threat, "strong", **SMALL)
    assert any("Square came closer" in warning for warning in hidden.warnings)
    assert truth.sum() <= hidden.robust_correct <= truth.sum() + 1 < hidden.clean_correct


def test_softening_keeps_the_logits_and_is_refused_where_the_backward_pass_recomputes():
    with random.forked(random.key(0)):
        model = nn.Sequential(nn.Flatten(), nn.Linear(48, 9), nn.ReLU(), nn.Linear(9, 5))
    _, x, y = linear()
    score = attacks.ModelScore(model, y, loss=attacks.margin, target=0 * y, soften=True)
    reading = score.read(x, softening=0.3)
    inner = model[:2](x)
    gate = torch.sigmoid(inner / (0.3 * inner.square().mean(1, keepdim=True).sqrt()))
    expected = ((model[3].weight[0] - model[3].weight[y]) * gate) @ model[1].weight
    assert torch.equal(reading.logits, model(x))
    torch.testing.assert_close(reading.grad.flatten(1), expected)
    smooth = copy.deepcopy(model)
    smooth[2] = nn.GELU()
    assert can_soften(model, x) and not can_soften(smooth, x)
    assert not can_soften(lambda z: checkpoint(model, z, use_reentrant=False), x)


def test_a_randomised_model_gets_every_attack_on_every_survivor():
    model, x, y = linear(count=6)

    def noisy(z):
        return model(z + 0.01 * torch.randn_like(z))

    result = evaluate(noisy, x, y, attacks.linf(0.5), "strong")
    assert [stage.name for stage in result.stages] == ["apgd-ce", "apgd-t", "anneal", "square"]
    assert result.robust_correct == 0 < result.clean_correct


@pytest.mark.parametrize("options", [{"suite": "strong"}, {"suite": "clean", "minimum": True}])
def test_an_interrupted_search_resumes_to_the_same_result(tmp_path, options):
    model, x, y = linear(count=20)
    arguments, calls, again = (model, x, y, attacks.linf(0.03)), [], []
    options = {**options, **SMALL, "batch_size": 8, "keep_images": 5}
    whole = evaluate(*arguments, **options, progress=calls.append)

    def stop(now):
        again.append(now)
        if len(again) == len(calls) // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        evaluate(*arguments, **options, state=tmp_path / "state", progress=stop)
    with pytest.raises(InputError, match="differs in: budget"):
        evaluate(*arguments, **options | {"budget": 2}, state=tmp_path / "state")
    again.clear()
    resumed = evaluate(*arguments, **options, state=tmp_path / "state", progress=again.append)
    assert 0 < len(again) < 0.8 * len(calls) and resumed.spending == whole.spending
    for name in ("broken_by", "adversarial", "nearest", "minimum_radii"):
        torch.testing.assert_close(getattr(resumed, name), getattr(whole, name))


class Flat(attacks.ThreatModel):
    project, ascend, size = attacks.Linf.project, attacks.Linf.ascend, attacks.Linf.size


@pytest.mark.parametrize(
    ("threat", "options", "message"),
    [
        (attacks.linf(0.1), {"budget": 2}, "only on the strong suite"),
        (attacks.linf(0.1), {"suite": "strong", "budget": 0}, "at least 0.01"),
        (attacks.linf(0.1), {"suite": "strong", "budget": math.nan}, "at least 0.01"),
        (attacks.linf(0.1), {"minimum": True, "individual": True}, "minimum radii"),
        (attacks.linf(torch.full((40,), 0.1)), {"minimum": True}, "one number"),
        (Flat(0.1), {"suite": "pgd", "minimum": True}, "not under flat"),
    ],
)
def test_what_cannot_act_is_refused(threat, options, message):
    with pytest.raises(InputError, match=message):
        evaluate(*linear(), threat, **options)


@pytest.mark.cuda
def test_both_searches_replay_graphs_on_a_gpu(caplog):
    model, x, y = linear(count=6)
    truth = true_radii(model, x, y, "linf")
    shifted = nn.Sequential(nn.ReLU(), model).cuda()  # It changes no image, but is softened.
    options = {"minimum": True, "budget": 0.2, "compile": False}
    result = evaluate(shifted, x, y, attacks.linf(0.03), Stage("anneal", steps=16), **options)
    assert torch.equal(result.robust, truth > 0.03) and not caplog.records
    assert (result.minimum_radii >= truth).all() and (result.minimum_radii <= 1.2 * truth).all()
