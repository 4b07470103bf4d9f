"""From a case to its report: the attacks under each threat model, and then the corruptions."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from .. import evaluation
from ..attacks.pixels import Pixels
from ..data.labels import numerals
from ..evaluation.engine.journal import Shelf
from ..evaluation.measurements.transfer import transferred
from ..evaluation.measurements.union import union_of
from ..files import cache_folder
from ..parallel import World
from ..plugins import is_factory, pin
from ..report.document import Document, document_of, union_fields
from ..report.images import attacked_images
from ..report.page import SHOWN, pictures_of
from ..report.report import Report
from . import _corruptions as corruptions
from ._attacks import Tests, Threat
from ._case import Case
from ._progress import progress


def measure(
    case: Case,
    tests: Tests,
    world: World,
    *,
    whole: bool,
    quiet: bool,
    state: Path | None = None,
    **settings: Any,
) -> Report:
    """Run the tests.

    Args:
        whole: Keep every adversarial image, and not only those of the page.
    """
    model, inputs, source = case.model, case.inputs, case.source
    code = [pin(model.name)[1]] if is_factory(model.name) and not model.info else []
    shelf, shown = Shelf(cache_folder() / "evaluations"), world.rank == 0 and not quiet
    results: dict[str, evaluation.Result] = {}
    for place, threat in enumerate(case.threats, 1):
        suite: Any = tests.suite
        if source is not None:
            suite = transferred(suite, threat.model, source.logits, source.name)
        with progress(shown=shown, prefix=f"{threat.name}, " * (len(case.threats) > 1)) as report:
            results[threat.name] = evaluation.evaluate(
                model.module,
                inputs.x,
                inputs.y,
                threat.model,
                suite,
                radii=tests.radii,
                minimum=tests.minimum,
                budget=_budget(tests, threat, case.threats),
                keep_images=None if whole or state else SHOWN,
                state=state and (state if place == 1 else _beside(state, place)),
                cache=None if state else shelf,
                code=[*threat.code, *code, *(source.code if source else ())],
                world=world,
                progress=report,
                **settings,
            )
    more: Document = {"transfer_from": source.facts} if source else {}
    warnings = [*inputs.warnings]
    if (sets := case.corruptions) is not None:
        with progress(shown=shown) as report:
            kept: Any = {"state": state and _beside(state, "corruptions"), "cache": shelf}
            found = corruptions.classify(
                model.module, sets, world, code=code, progress=report, **kept, **settings
            )
        more["corruptions"] = corruptions.figures_of(sets, found)
        warnings += corruptions.warnings_of(sets)
        results = results or {"": corruptions.pooled(model.module, sets, found, **settings)}
    shelf.clear()
    result, *others = results.values()
    result = union_of(results) if others else result
    threats = [_described(threat) for threat in case.threats] or [
        {"norm": "linf", "eps_as_given": "0"}
    ]
    classes = inputs.classes or numerals(result.classes)
    document = document_of(
        replace(result, warnings=tuple(dict.fromkeys((*warnings, *result.warnings)))),
        threat=threats[0],
        classes=classes,
        model={"name": model.name, "weights": model.weights, "normalization": model.normalization},
        **inputs.facts,
        **more,
    )
    if others:
        document |= union_fields(document, [*results.values()], threats)
    if inputs.identities is not None:
        document["examples"]["images"] = inputs.identities
    keeps_images = whole and world.rank == 0 and case.threats
    return Report(
        document,
        images=attacked_images(inputs.x, result) if keeps_images else None,
        pictures=pictures_of(document, classes, inputs.x, result.adversarial),
        history=model.history,
    )


def _budget(tests: Tests, threat: Threat, union: list[Threat]) -> float:
    """In a union, a budget passes over L0 and patches, whose suites have none."""
    fixed = [isinstance(each.model, Pixels) for each in (threat, *union)]
    return 1.0 if fixed[0] and not all(fixed) else tests.budget


def _beside(state: Path, suffix: object) -> Path:
    return state.with_name(f"{state.name}.{suffix}")


def _described(threat: Threat) -> Document:
    factory = {} if threat.factory is None else {"factory": threat.factory}
    return {"norm": threat.model.norm, "eps_as_given": threat.eps, **factory}
