"""Accuracy on corrupted copies of the test images."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import data, models, random
from ..attacks import linf
from ..attacks.score import predictions
from ..data.formats.corruptions import EXTRA, SEVERITIES, USUAL, Corrupted
from ..data.source import listed
from ..data.transforms.preprocess import sample_shapes
from ..errors import InputError
from ..evaluation import Audit, Progress, Result
from ..evaluation.engine.batching import Batching, fitting_batch_size
from ..evaluation.engine.journal import Cached, Journal, Shelf
from ..evaluation.inputs.examples import _unit, digest
from ..evaluation.inputs.model import true_float32, weights_hash, with_flip
from ..evaluation.inputs.traits import inspect
from ..evaluation.search.verdicts import Judge
from ..parallel import World
from ._subject import Location


class Corruptions(NamedTuple):
    """The sets of a folder, with the labels of one model, and what brings them to its size."""

    name: str
    sets: list[Corrupted]
    preprocess: data.Preprocess


def corruptions_for(
    name: str,
    sets: Sequence[Corrupted],
    shape: Sequence[int],
    classes: Sequence[str] | None,
    *,
    limit: int | None,
    files: Location | None,
) -> Corruptions:
    """The images were cropped before they were corrupted, so they are not cropped again."""
    if len(shape) != 4 or classes is None:
        raise InputError("Corruptions are images in [0, 1], and this model takes other inputs.")

    def chosen(source: data.Source) -> data.Source:
        if files is not None:
            source = data.open_test(source, files=Path(files))
        return data.match_classes(source.limit(limit), classes)

    size = shape[2], shape[3]
    at_size = all(sample_shapes(each.source, 1)[0][:2] == size for each in sets)
    preprocess = data.Preprocess(size=None if at_size else size, channels=shape[1])
    return Corruptions(
        name, [each._replace(source=chosen(each.source)) for each in sets], preprocess
    )


def classify(
    model: Callable[..., Any],
    corruptions: Corruptions,
    world: World,
    *,
    state: Path | None,
    cache: Shelf,
    code: Sequence[str],
    progress: Callable[[Progress], None],
    flip: bool = False,
    seed: int = 0,
    batch_size: int | None = None,
    **_: Any,
) -> list[Tensor]:
    """The likeliest classes of each set's images. Each finished set is recorded, for resuming."""
    device, preprocess = world.device, corruptions.preprocess
    batching, found = Batching(batch_size or 2, world), []
    key = random.fold(random.key(seed), world.rank)

    def passes(judge: Judge, source: data.Source) -> list[tuple[Tensor, Tensor]]:
        parts = []
        with closing(
            data.eval_batches(source, preprocess, batching.size * world.size, world)
        ) as all_:
            for x, _, index, _ in all_:
                logits = judge.logits(_unit(x))
                top = logits.topk(min(5, logits.shape[1])).indices
                top[:, 0] = predictions(logits)
                parts.append((index.cpu(), top.int().cpu()))  # type: ignore[union-attr]
        return parts

    with torch.inference_mode(False), true_float32(device), random.forked(key, device):
        with world.together():
            few = _unit(data.LazyImages(corruptions.sets[0].source, preprocess)[:2].to(device))
            admitted = models.admit(model, few)
            traits = inspect(admitted, few)
            size = batch_size or (64 if admitted.no_gradient else fitting_batch_size(admitted, few))
        batching.size = min(world.gather(size))
        judge = Judge(with_flip(admitted) if flip else admitted, traits.randomised, batching)
        identity = {"model": [weights_hash(model), flip], "code": list(code), "seed": seed}
        identity |= {"data": corruptions.name, "preprocessing": str(preprocess)}
        with world.together():
            if state is None and world.rank == 0:
                journal: Journal = Cached(cache, identity)
            else:
                journal = Journal(None if world.rank else state, identity)
        with closing(journal):
            with world.together():
                journal.check_model(
                    {"clean": {} if judge.randomised else {"logits": traits.logits}}
                )
            for place, (name, severity, source) in enumerate(corruptions.sets):
                with world.together():
                    label = f"{name}/{severity}/{data.fingerprint(source, images=8)}"
                    record = journal.saved(label)
                if (record := world.first(record)) is None:
                    with random.forked(random.fold(key, place), device):
                        work = partial(batching.share, partial(passes, judge, source))
                        parts = [part for share in batching.retry(work) for part in share]
                    rows, top = (torch.cat(column) for column in zip(*parts, strict=True))
                    record = {"classes": top[rows.argsort()]}
                    with world.together():
                        journal.add(label, record)
                found.append(record["classes"].long())
                done = (place + 1) / len(corruptions.sets)
                progress(Progress(0.0, "corruptions", done, *_counts(corruptions.sets, found)))
            journal.finish()
    return found


def _counts(sets: Sequence[Corrupted], found: Sequence[Tensor]) -> tuple[int, int]:
    pairs = zip(sets, found, strict=False)
    correct = sum(int((top[:, 0].numpy() == each.source.labels).sum()) for each, top in pairs)
    return correct, sum(map(len, found))


def _headline(corruptions: Corruptions) -> set[str]:
    names = {each.name for each in corruptions.sets}
    return names - set(EXTRA) or names


def figures_of(corruptions: Corruptions, found: Sequence[Tensor]) -> dict[str, Any]:
    """The report's `corruptions`."""
    headline, rows = _headline(corruptions), dict[str, dict[str, Any]]()
    for each, top in zip(corruptions.sets, found, strict=True):
        row = rows.setdefault(each.name, {"name": each.name, "extra": each.name not in headline})
        correct, n = _counts([each], [top])
        figures = {"severity": each.severity, "n": n, "correct": correct, "accuracy": correct / n}
        row.setdefault("severities", []).append(figures)
    for row in rows.values():
        row["accuracy"] = statistics.fmean(each["accuracy"] for each in row["severities"])
    usual, extra = (
        [r["accuracy"] for r in rows.values() if r["extra"] == e] for e in (False, True)
    )
    return {
        "name": corruptions.name,
        "preprocessing": str(corruptions.preprocess),
        "mean_accuracy": statistics.fmean(usual),
        "extra_mean_accuracy": statistics.fmean(extra) if extra else None,
        "rows": list(rows.values()),
    }


def warnings_of(corruptions: Corruptions) -> list[str]:
    headline = _headline(corruptions)
    have = {each[:2] for each in corruptions.sets}
    lacking = [name for name in USUAL if any((name, at) not in have for at in SEVERITIES)]
    reasons = {"lacks all or part of": lacking, "also has": sorted(headline - set(USUAL))}
    why = ", and ".join(f"{verb} {listed(names)}" for verb, names in reasons.items() if names)
    text = f"The mean over corruptions is not the published one: {corruptions.name} {why}"
    return [
        *[text + "." * (not text.endswith("…"))] * bool(why),
        *corruptions.sets[0].source.warnings,
    ]


def pooled(
    model: Callable[..., Any], corruptions: Corruptions, found: Sequence[Tensor], **settings: Any
) -> Result:
    """Where there are no clean images: a result over all the sets that the mean covers."""
    headline = _headline(corruptions)
    kept = [pair for pair in zip(corruptions.sets, found, strict=True) if pair[0].name in headline]
    labels = torch.cat([torch.from_numpy(each.source.labels).long() for each, _ in kept])
    top = torch.cat([top for _, top in kept])
    return Result(
        suite="clean",
        title="No attack",
        autoattack=False,
        threat=linf(0.0),
        classes=len(kept[0][0].source.classes),
        labels=labels,
        clean_top5=top,
        predictions=top[:, 0],
        broken_by=torch.full_like(labels, -1),
        stages=(),
        adversarial={},
        warnings=(),
        audit=Audit(0.0, int((top[:, 0] < 0).sum()), 0.0, 1.0),
        seed=settings.get("seed", 0),
        precision="float32",
        flip=settings.get("flip", False),
        individual=False,
        weights_hash=weights_hash(model),
        data_hash=digest("".join(data.fingerprint(each.source, images=8) for each, _ in kept), []),
    )
