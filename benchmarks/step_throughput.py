"""The training step, beside ordinary PyTorch loops that compute the same thing.

A CPU works in float32 and a GPU in bfloat16, all in channels-last layout. Our attack takes the
precision that a run would; where that is lower, one more row keeps it in float32. torchattacks has
no row for APGD, because its APGD is the evaluation form, which is another computation.
"""

import argparse
import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import _baselines as baselines
import torch
from _baselines import Workload
from _harness import Row, arguments, interleave, peak_memory, report, row, side_by_side, timed
from torch import Tensor, nn

from fnrobust import attacks, data, models, optim, random, runs, training, tree
from fnrobust.parallel import World
from fnrobust.runs.loop.attack_precision import LEAST_SHARE

WORKLOADS = {
    "preactresnet18-fgsm": Workload("preact_resnet18", "fgsm", 32),
    "preactresnet18-pgd10": Workload("preact_resnet18", "pgd", 32),
    "preactresnet18-trades": Workload("preact_resnet18", "trades", 32),
    "preactresnet18-arwp": Workload("preact_resnet18", "arwp", 32),
    "convnext-t-convstem-apgd2": Workload("convnext_tiny_convstem", "apgd", 224),
    "vit-s-convstem-apgd2": Workload("vit_small_convstem", "apgd", 224),
    "wrn-28-10-pgd10": Workload("wrn_28_10", "pgd", 32),
    "xcit-s12-apgd2": Workload("xcit_small_12_p16_224", "apgd", 224),
    "vit-s-lora-apgd2": Workload("vit_small_patch16_224.augreg_in21k_ft_in1k", "apgd", 224, lora=8),
}
APART = {
    "wrn-28-10-pgd10": "-for-wrn",
    "xcit-s12-apgd2": "-for-xcit",
    "vit-s-lora-apgd2": "-for-lora",
}
"""What these workloads add to their baselines' names, which keeps them out of the six's means."""
QUICK = ["preactresnet18-fgsm", "preactresnet18-pgd10"]


def method_of(work: Workload, starts: list[Tensor] | None = None) -> training.Method:
    """The workload's method. `starts` collects the points from which its attack begins."""
    threat = attacks.linf(work.eps)
    if work.method == "apgd":
        objective = training.adversarial(attacks.apgd(threat, steps=2))
        average = optim.ema(baselines.EMA_DECAY)
        return training.Method(objective, optim.adamw(**baselines.ADAMW), ema=average)
    pgd = attacks.pgd(threat, steps=work.steps, step_size=work.step_size)

    def watched(score: attacks.Score, x: Tensor, key: Tensor) -> Tensor:
        if not starts:
            starts.append(threat.sample(key, x))
        return pgd(score, x, key)

    attack = pgd if starts is None else watched
    objective = (training.trades if work.method == "trades" else training.adversarial)(attack)
    noise = optim.arwp(baselines.SIGMA, eta=baselines.ETA, beta=baselines.BETA)
    return training.Method(
        objective, optim.sgd(**baselines.SGD), noise if work.method == "arwp" else None
    )


def execution_on(device: torch.device, compile: bool, **more: Any) -> training.Execution:
    on_gpu = device.type == "cuda"
    return training.Execution(
        precision="bfloat16" if on_gpu else "float32",
        channels_last=True,
        compile=compile,
        cuda_graph=compile and on_gpu,
        **more,
    )


class Ours:
    """The step, with the interface of a baseline."""

    def __init__(
        self,
        method: training.Method,
        module: nn.Module,
        device: torch.device,
        compile: bool,
        attack_precision: str = "auto",
    ) -> None:
        model, self.attack_precision = models.functional(module), attack_precision
        execution = execution_on(device, compile, attack_precision=attack_precision)
        self.trainer = training.make_trainer(model, method, execution, donate=True)
        self.state = self.trainer.init(random.key(0, device))

    @property
    def params(self) -> list[Tensor]:
        return list(self.state.params.values())

    def tensors(self) -> list[Tensor]:
        return tree.leaves(self.state)

    def step(self, x: Tensor, y: Tensor) -> Tensor:
        if self.attack_precision == "auto":
            self._choose_precision(training.Batch(x, y))
        self.state, metrics = self.trainer.step(self.state, training.Batch(x, y))
        return metrics["loss"]

    def _choose_precision(self, batch: training.Batch) -> None:
        """As a run does before its first step, but from one batch."""
        self.attack_precision = "same"
        for name in self.trainer.lower_precisions(tuple(batch.x.shape[1:]), batch.x.device):
            lowered = self.trainer.with_attack_precision(name)
            gain, exact = lowered.attack_gains(self.state, batch).tolist()
            if gain >= LEAST_SHARE * exact > 0:
                self.trainer, self.attack_precision = lowered, name
                return


def prepare(name: str, options: argparse.Namespace) -> Callable[[], list[Row]]:
    """Compile the contenders and check that they agree. The result times them."""
    work, device = WORKLOADS[name], options.device
    on_gpu, small = device.type == "cuda", work.size == 32
    torch.backends.cudnn.benchmark = True
    batch = options.batch_size or ((128 if small else 64) if on_gpu else (32 if small else 8))
    classes = 10 if small else 1000
    spec = models.ModelSpec(work.model, classes, size=(work.size,) * 2, lora=work.lora)
    module = models.create_model(spec, pretrained=work.lora > 0, seed=0)
    x = random.uniform(random.key(0, device), (batch, 3, work.size, work.size))
    y = random.randint(random.key(1, device), classes, (batch,))
    initial = torch.cat([p.detach().flatten() for p in module.parameters() if p.requires_grad]).to(
        device
    )

    starts: list[Tensor] = []
    make_ours = partial(
        Ours, module=module, device=device, attack_precision=options.attack_precision
    )
    makers = {"uncompiled": partial(make_ours, method_of(work, starts), compile=False)}
    if options.compile:
        makers["compiled"] = partial(make_ours, method_of(work), compile=True)
    if not (on_gpu or small) or options.attack_precision not in ("auto", "same"):
        makers["float32"] = partial(
            make_ours, method_of(work), compile=False, attack_precision="same"
        )
    peers = ["compiled-module"] * options.peers
    peers += ["torchattacks"] * bool(peers and small and importlib.util.find_spec("torchattacks"))
    for kind in ["eager", *peers]:
        makers[kind] = partial(baselines.Loop, work, module, device, kind)
    contenders, facts, updates = {}, {}, {}
    for kind, make in makers.items():
        contenders[kind] = contender = make()
        contender.start = starts[0].clone() if starts else None
        losses: list[Tensor] = []
        first = timed(lambda c=contender, found=losses: found.append(c.step(x, y)), device)
        updates[kind] = torch.cat([p.detach().flatten() for p in contender.params]) - initial
        facts[kind] = {"first_step_seconds": first, "loss": float(losses[0])}
    for kind, update in updates.items():
        cosine = torch.cosine_similarity(update.double(), updates["eager"].double(), 0)
        facts[kind]["update_cosine"] = float(cosine)
        # Rounding flips tiny gradients' signs. Weight noise and the peer's start are drawn apart.
        # A lowered attack finds other images, so the contender in float32 answers for its update.
        is_lowered = getattr(contenders[kind], "attack_precision", "same") != "same"
        is_aligned = cosine >= 0.5 or (is_lowered and "float32" in contenders)
        if abs(facts[kind]["loss"] / facts["eager"]["loss"] - 1) > 0.1 or not is_aligned:
            raise SystemExit(f"{name}: {kind} does not compute what eager does: {facts}")
    del updates

    def measure() -> list[Row]:
        repeats = 10 if on_gpu else 1

        def steps(contender: Ours | baselines.Loop, count: int = repeats) -> None:
            for _ in range(count):
                contender.step(x, y)

        for kind, contender in contenders.items():
            steps(contender, 2 * on_gpu)
            if kind in ("compiled", "uncompiled", "eager"):
                extra = peak_memory(partial(steps, contender, 1), device, graphs=kind == "compiled")
                facts[kind]["memory"] = extra + sum(t.nbytes for t in contender.tensors())
        timings = {kind: partial(steps, contender) for kind, contender in contenders.items()}
        seconds = interleave(timings, rounds=options.rounds or (7 if on_gpu else 3), device=device)
        pairs = [("compiled", kind, kind) for kind in ["eager", *peers] if options.compile]
        pairs.append(("uncompiled", "eager", "eager-for-uncompiled"))
        if "float32" in contenders:
            pairs.append(("float32", "eager", "eager-for-float32-attack"))
        rows = [
            row(
                name,
                baseline + APART.get(name, ""),
                ours=[s / repeats for s in seconds[ours]],
                theirs=[s / repeats for s in seconds[theirs]],
                batch_size=batch,
                attack_precision=contenders[ours].attack_precision,
                first_step_seconds=facts[ours]["first_step_seconds"],
                baseline_first_step_seconds=facts[theirs]["first_step_seconds"],
                loss_ratio=facts[ours]["loss"] / facts[theirs]["loss"],
                update_cosine=min(facts[kind]["update_cosine"] for kind in (ours, theirs)),
                **(
                    {"memory_ratio": facts[ours]["memory"] / facts["eager"]["memory"]}
                    if theirs == "eager" and ours != "float32"
                    else {}
                ),
            )
            for ours, theirs, baseline in pairs
        ]
        if work.method == "fgsm" and options.compile and not options.quick:
            rows.append(
                whole_epochs(name, module, batch, partial(steps, contenders["compiled"]), device)
            )
        return rows

    return measure


def whole_epochs(
    name: str, module: nn.Module, batch: int, bare: Callable[[int], None], device: torch.device
) -> Row:
    """Epochs of `fit`, with loading, cropping and flipping, in turn with as many bare steps."""
    count = 390 if device.type == "cuda" else 4
    images = (random.uniform(random.key(0), (count * batch, 32, 32, 3)) * 255).byte()
    source = data.arrays(images, torch.arange(len(images)) % 10)
    bare_seconds = []
    experiment = runs.Experiment(
        module=module,
        method=method_of(WORKLOADS[name]),
        loader=data.Loader(source, batch, augment=data.Augment(pad=4, flip=0.5)),
        epochs=4,
        execution=execution_on(device, True),
        after_epoch=lambda *_: bare_seconds.append(timed(partial(bare, count), device)),
    )
    with tempfile.TemporaryDirectory() as out:
        history = runs.fit(experiment, out, world=World(device=device), progress=False).history
    epochs = [len(images) / each["images_per_second"] for each in history]
    return row(
        name, "bare-step-for-epoch", ours=epochs[1:], theirs=bare_seconds[1:], batch_size=batch
    )


if __name__ == "__main__":
    parser = arguments(__doc__)
    parser.add_argument("--workload", action="append", choices=WORKLOADS)
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--rounds", type=int)
    parser.add_argument(
        "--peers",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="also time a loop with torch.compile(model), and torchattacks if it is installed",
    )
    parser.add_argument(
        "--compile", action=argparse.BooleanOptionalAction, default=True, help="time that step too"
    )
    parser.add_argument(
        "--attack-precision", choices=["auto", "same", "bfloat16", "int8"], default="auto"
    )
    given = parser.parse_args()
    names = given.workload or (QUICK if given.quick else list(WORKLOADS))
    rows = side_by_side([partial(prepare, name, given) for name in names], given.device)
    report(rows, given.json, given.device)
