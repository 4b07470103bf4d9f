"""100 iterations of APGD-CE on a pretrained ConvNeXt-T, in int8 and float32, beside pyautoattack's.

Every image gets all the iterations. An attack's gain is how far it raises the mean margin, which
is measured in float32. Our time includes fitting the quick form to the model.
"""

from functools import partial
from pathlib import Path

import torch
from _harness import arguments, in_turns, report, row, timed
from PIL import Image, ImageOps
from pyautoattack.autopgd_base import APGDAttack
from torch import Tensor, nn
from torchvision.transforms.functional import to_tensor

from fnrobust import attacks, models, random
from fnrobust.speed.quick import for_attacks

STEPS = 100
IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225), "size": (224, 224)}


def load(path: Path) -> Tensor:
    with Image.open(path) as photo:
        return to_tensor(ImageOps.fit(photo.convert("RGB"), (224, 224)))


def ours(module: nn.Module, x: Tensor, y: Tensor, eps: float, *, int8: bool) -> Tensor:
    score = attacks.ModelScore(for_attacks(module, x, int8=int8), y)
    attack = attacks.apgd(attacks.linf(eps), steps=STEPS, random_start=True)
    return attack(score, x, random.fold(random.key(0), torch.arange(len(x))))


def theirs(module: nn.Module, x: Tensor, y: Tensor, eps: float) -> Tensor:
    attack = APGDAttack(module, n_iter=STEPS, eps=eps, seed=0, device=x.device)
    attack.init_hyperparam(x)
    return attack.attack_single_run(x, y)[0]


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("photos", type=Path, nargs="+")
    parser.add_argument("--eps", type=float, default=1 / 255)
    parser.add_argument("--rounds", type=int, default=1)
    given = parser.parse_args()
    cpu = torch.device("cpu")
    spec = models.ModelSpec("convnext_tiny.fb_in1k", 1000, **IMAGENET)
    module = models.create_model(spec, pretrained=True).eval().requires_grad_(False)
    x = torch.stack([load(path) for path in given.photos[: 2 if given.quick else None]])
    y = module(x).argmax(1)

    def measured(attack: partial[Tensor]) -> tuple[float, float]:
        found: list[Tensor] = []
        seconds = timed(lambda: found.append(attack(module, x, y, given.eps).detach()), cpu)
        gain = attacks.margin(module(found[0]), y) - attacks.margin(module(x), y)
        return seconds, float(gain.mean())

    contenders = {
        "int8": partial(ours, int8=True),
        "float32": partial(ours, int8=False),
        "theirs": partial(theirs),
    }
    results = in_turns(
        {k: partial(measured, f) for k, f in contenders.items()}, rounds=given.rounds
    )
    seconds = {kind: [taken for taken, _ in each] for kind, each in results.items()}
    gains = {kind: sum(gain for _, gain in each) / len(each) for kind, each in results.items()}
    rows = [
        row(
            "convnext-t-apgd100",
            f"autoattack-for-apgd-in-{kind}",
            ours=seconds[kind],
            theirs=seconds["theirs"],
            images=len(x),
            gain=gains[kind],
            baseline_gain=gains["theirs"],
        )
        for kind in ("int8", "float32")
    ]
    report(rows, given.json, cpu)
