"""The median minimum radius of our search, and of adv-lib's attacks at the same number of passes.

It also counts the images that stand at radii near that median, beside the standard suite's count.

It needs `pip install --no-deps adv-lib`. That package's own dependency visdom does not build, and
only draws its logs.
"""

import json
import math
import sys
from functools import partial
from unittest.mock import MagicMock

import _zoo
import torch
from _harness import Row, arguments
from _trained import Subject

from fnrobust import attacks, evaluation


def rivals(norm: str, steps: int) -> dict:
    """Each takes one forward and one backward pass in a step."""
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib.attacks import alma, ddn, fmn, pdpgd, sigma_zero

    if norm == "l0":  # It counts values, and not pixels, so it is at its best on grey images.
        return {"sigma-zero": partial(sigma_zero, num_steps=steps)}

    order = attacks.threat_model(norm, 0).order
    found = {
        "fmn": partial(fmn, norm=order, steps=steps),
        "pdpgd": partial(pdpgd, norm=order, num_steps=steps),
    }
    if norm == "linf":
        found["fmn, long steps"] = partial(found["fmn"], α_init=10)
    else:
        found["alma"] = partial(alma, distance=norm, num_steps=steps)
    return found | ({"ddn": partial(ddn, steps=steps)} if norm == "l2" else {})


def compared(case: Subject, norm: str) -> Row:
    threat = attacks.threat_model(norm, 0)
    result = evaluation.evaluate(*case, threat, "clean", minimum=True, compile=False)
    passes = math.ceil(result.spending[-1][0] / result.clean_correct)
    correct = result.correct.to(case.x.device)
    x, y, medians = case.x[correct], case.y[correct], {}
    for name, attack in rivals(norm, passes).items():
        torch.manual_seed(0)
        z = attack(case.module.requires_grad_(False), x.clone(), y).detach()
        radii = torch.where(case.module(z).argmax(1) != y, threat.size(z - x), math.inf)
        medians[name] = float(radii.median())
    ours = float(result.minimum_radii[result.correct].median())
    standing = {}
    for radius in [math.ceil(ours)] if norm == "l0" else [0.8 * ours, ours, 1.2 * ours]:
        suite = evaluation.evaluate(*case, threat.with_radius(radius), "standard", compile=False)
        standing[f"{radius:.3g}"] = int((result.minimum_radii > radius).sum()), suite.robust_correct
    ratio = ours / min(medians.values())
    return {"passes": passes, "ours": ours, **medians, "ratio": ratio, "standing": standing}


if __name__ == "__main__":
    parser = arguments(__doc__)
    _zoo.add_options(parser)
    given, rows = parser.parse_args(), []
    for case in _zoo.cases(given):
        for norm in given.norm or ["linf", "l2", "l1", "l0"]:
            rows.append({"model": case.name, "norm": norm, **compared(case.subject, norm)})
            print(json.dumps(rows[-1]), flush=True)
    if given.json:
        given.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
