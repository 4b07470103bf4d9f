"""`attack_precision="auto"`: the quickest precision in which the attack keeps its strength.

The attack's gain is how much it raises the loss. It is measured against the float32 attack's, on
the batches that come next, at the start of a run and after each validation. A precision that keeps
too little is given up for good. The choice rests on no timing, and is saved in the run's history,
so a resumed run takes the same steps.
"""

import math
from contextlib import closing

import torch

from ...speed.check import error_summary
from ...speed.precision import AttackPrecision
from ...training import Trainer
from .active_run import ActiveRun

_QUICKEST_FIRST: tuple[AttackPrecision, ...] = ("int8", "bfloat16", "same")

LEAST_SHARE = 0.97
_CLEAR_SHARE = 0.99
"""A measurement goes on until it shows this share, or has taken `_ENOUGH_IMAGES`."""
_ENOUGH_IMAGES = 64


def chosen_precision(run: ActiveRun, trainer: Trainer, *, announce: bool) -> AttackPrecision:
    """The precision for the run's next steps.

    Args:
        announce: Print the choice even if it is not new.
    """
    setup, history = run.setup, run.history
    epoch, steps_into_epoch = divmod(history.step, setup.steps_per_epoch)
    loader = setup.experiment.loader
    shape = (loader.preprocess.channels, *loader.size_at(epoch))
    offered = setup.world.gather(trainer.lower_precisions(shape, setup.world.device))
    stored = history.attack_precision
    remaining = _QUICKEST_FIRST[_QUICKEST_FIRST.index(stored) :] if stored else _QUICKEST_FIRST
    candidates = [each for each in remaining if all(each in own for own in offered)]

    every = (setup.validation.every if setup.validation else 0) or 1
    if candidates and steps_into_epoch == 0 and epoch % every == 0:
        _measure(run, trainer, candidates, announce)
    elif stored not in (None, "same") and stored not in candidates:
        run.say(f"This machine cannot attack in {stored}, so attack passes run in float32.")
        history.attack_precision = "same"
    elif stored in candidates and announce:
        run.say(f"Attack passes run in {stored}, as before.")
    return history.attack_precision if history.attack_precision in candidates else "same"


def _measure(
    run: ActiveRun, trainer: Trainer, candidates: list[AttackPrecision], announce: bool
) -> None:
    """Store the first of the candidates that keeps the gain. With no gain, nothing changes."""
    history = run.history
    trainer.release()  # The measurement is eager, and needs the memory of the step's CUDA graph.
    for precision in candidates:
        share = _share_kept(run, trainer.with_attack_precision(precision))
        if share is None:
            return
        if share >= LEAST_SHARE:
            tell = run.say if announce or precision != history.attack_precision else run.note
            tell(f"Attack passes run in {precision}, which keeps {share:.1%} of the attack's gain.")
            history.attack_precision = precision
            return
        outcome = "fails" if math.isnan(share) else f"keeps only {share:.1%} of its gain"
        run.say(f"In {precision} the attack {outcome}.")
    run.say("Attack passes run in float32 from here on.")
    history.attack_precision = "same"


def _share_kept(run: ActiveRun, trainer: Trainer) -> float | None:
    """Of the float32 attack's gain. None if that has none, and NaN if either attack fails."""
    setup, first = run.setup, run.history.step
    count = math.ceil(_ENOUGH_IMAGES / setup.experiment.loader.batch_size)
    state = run.state.with_settings(**run.settings(first))
    totals = torch.zeros(2)
    with closing(setup.batches(range(first, min(first + count, setup.total_steps)))) as stream:
        for batch in stream:
            try:
                totals += trainer.attack_gains(state, batch).cpu()
            except Exception as error:  # A fault that is not the precision's shows in the step.
                run.note(f"Measuring the attack's gain failed with {error_summary(error)}.")
                totals += math.nan
            lowered, exact = setup.world.sum(totals).tolist()
            if not math.isfinite(lowered + exact):
                return math.nan
            if exact <= 0:
                return None
            if lowered >= _CLEAR_SHARE * exact:
                break
    return lowered / exact
