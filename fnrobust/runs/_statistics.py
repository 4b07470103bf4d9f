"""A run resumes with frozen batch norm doing what it did when the run began."""

from dataclasses import replace

from ..errors import InputError
from ..models.statistics import frozen_norms, update_frozen_statistics
from ._plan import Plan
from .likeness import copy_of
from .storage.state_file import Saved

_HOLDS = "holds_statistics"


def statistics_of(plan: Plan) -> dict[str, bool]:
    """The fact to store in a state's identity."""
    return {_HOLDS: bool(frozen_norms(plan.experiment.module))}


def with_saved_statistics(plan: Plan, saved: Saved) -> Plan:
    """The plan that continues a state. Where the state does not say, frozen layers updated theirs.

    A run with a configuration has an option for this, which is compared with the others.
    """
    experiment = plan.experiment
    held, holds = saved.identity.get(_HOLDS, False), statistics_of(plan)[_HOLDS]
    if experiment.record is not None or held == holds:
        return plan
    if held:
        raise InputError("Cannot resume, because the run's frozen layers held their statistics.")
    module = copy_of(experiment.module)
    update_frozen_statistics(module)
    return Plan(replace(experiment, module=module), plan.world)
