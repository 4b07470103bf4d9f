"""The median minimum radius of our search, and of adv-lib's attacks at the same number of passes.

It needs `pip install --no-deps adv-lib`. That package's own dependency visdom does not build, and
only draws its logs.
"""

import json
import math
import sys
from functools import partial
from unittest.mock import MagicMock

import torch
from _harness import Row, arguments
from _trained import Subject, subject
from strength import MODELS, NORMS, SIZE

from fnrobust import attacks, evaluation


def rivals(norm: str, steps: int) -> dict:
    """Each takes one forward and one backward pass in a step."""
    sys.modules.setdefault("visdom", MagicMock())
    from adv_lib.attacks import alma, ddn, fmn, pdpgd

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
    # Each of our runs also takes a pass to confirm its result.
    passes = math.ceil(result.spending[-1][0] / result.clean_correct) + 13
    correct = result.correct.to(case.x.device)
    x, y, medians = case.x[correct], case.y[correct], {}
    for name, attack in rivals(norm, passes).items():
        torch.manual_seed(0)
        z = attack(case.module.requires_grad_(False), x.clone(), y).detach()
        radii = torch.where(case.module(z).argmax(1) != y, threat.size(z - x), math.inf)
        medians[name] = float(radii.median())
    ours = float(result.minimum_radii[result.correct].median())
    return {"passes": passes, "ours": ours, **medians, "ratio": ours / min(medians.values())}


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--limit", type=int, default=100)
    parser.add_argument("--model", action="append", choices=MODELS)
    given, rows = parser.parse_args(), []
    for name in given.model or ["cnn-apgd", "cnn-silu"][: 1 if given.quick else None]:
        case = subject(name, given.limit, given.device, SIZE)
        for norm in NORMS:
            rows.append({"model": name, "norm": norm, **compared(case, norm)})
            print(json.dumps(rows[-1]), flush=True)
    if given.json:
        given.json.write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")
