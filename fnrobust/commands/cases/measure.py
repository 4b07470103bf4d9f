"""Running the measurements of a case, and making its report."""

from dataclasses import replace
from functools import partial
from typing import Any

from ... import evaluation
from ...errors import InputError
from ...evaluation import Examples, Options, Result
from ...files import cache_folder
from ...report.images import SHOWN_PICTURES, attacked_images, pictures_of
from ...report.report import Report
from ._results import class_names, pooled_result, results_of
from .case import Case
from .progress import progress


def measure_case(case: Case, options: Options, *, keep_images: bool, quiet: bool) -> Report:
    """Run the case on the options' world. Without a state file, finished work goes to the cache.

    Args:
        keep_images: Keep every adversarial image, and not only those of the page.
    """
    assert options.world is not None
    world = options.world
    is_first = world.rank == 0
    model, inputs = case.model, case.inputs
    measurements = [each for each in (case.attack, case.corruptions, *case.own) if each is not None]
    with progress(shown=is_first and not quiet) as show:
        options = replace(
            options,
            # A state file keeps them all, so that a later call can ask for them.
            keep_images=None if keep_images or options.state else SHOWN_PICTURES,
            cache=None if options.state else cache_folder() / "evaluations",
            code=[] if model.code_digest is None else [model.code_digest],
            surrogate=None if case.surrogate is None else case.surrogate.other,
            progress=show,
        )
        module = model.metered if case.counts_queries else model.module
        found = evaluation.measure(module, Examples(inputs.x, inputs.y), measurements, options)
    attacked = None if case.attack is None else found.pop(0)
    corrupted = None if case.corruptions is None else found.pop(0)
    result = attacked or pooled_result(case, corrupted, options)
    results = results_of(case, result, corrupted, found)
    is_smoothed = results.proof is not None and results.proof.is_smoothing
    if model.labels_alone or is_smoothed:  # Labels rank no classes, and have no loss.
        unknown = dict.fromkeys(["top5_accuracy", "clean_loss", "adversarial_loss"])
        results = results.model_copy(update=unknown)
    if case.counts_queries:
        results = results.model_copy(update={"queries_sent": sum(world.gather(model.meter.sent))})

    images = None
    if keep_images and is_first and attacked is not None:
        adversarial = result.nearest if result.suite == "minimum" else result.adversarial
        images = attacked_images(inputs.x, adversarial, partial(_is_unchanged, inputs.x, result))
    classes = class_names(case, result)
    pictures = pictures_of(results.examples, classes, inputs.x, result.adversarial)
    return Report(results, images=images, pictures=pictures, history=model.history)


def _is_unchanged(x: Any, result: Result) -> bool:
    """Whether these are still the images that were evaluated."""
    try:
        return Examples(x, result.labels).hash == result.data_hash
    except InputError:
        return False
