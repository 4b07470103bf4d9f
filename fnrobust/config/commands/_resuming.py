"""What a command may change about the run that it resumes, and how to resume one that stopped."""

import shlex
from collections.abc import Collection, Sequence
from dataclasses import replace
from os import environ

from ...errors import InputError
from ...parallel import World
from ...plugins import is_remembered
from ...runs import Experiment
from ...runs.experiment import is_object
from ...runs.resuming.identity import check_options
from ..building.record import FREE_BY_FLAG
from ..loading.merge import Layer, merge
from ..sections.schema import Config, own_parts, to_values


def checked_against(
    experiment: Experiment,
    stored: list[Layer],
    out: str,
    *,
    flags: Collection[str],
    reset_optimizer: bool = False,
) -> Experiment:
    """The experiment, unless it differs from the run in `out` by more than the flags allow.

    Args:
        stored: The configuration of that run, or nothing if there is none.
        flags: The options that the command's flags set.
    """
    record = experiment.record
    assert record is not None
    free = {key for key in record.free if key in flags or key not in FREE_BY_FLAG}
    if reset_optimizer:
        free |= {key for key in record.options if key.startswith(("optimizer.", "schedule."))}
    if stored:
        try:
            before = to_values(merge(stored))
        except InputError as error:
            raise InputError(f"In {stored[-1].stored_at}: {error}") from None
        check_options(before, record.options, free, out)
    return replace(experiment, record=record._replace(free=frozenset(free)))


def how_to_resume(command: str, configs: Sequence[Config], out: str, world: World) -> str:
    """A sentence with the command that continues what is in `out`."""
    flags = ["--resume", "--out", out]
    on_several_machines = world.size != int(environ.get("LOCAL_WORLD_SIZE", world.size))
    if on_several_machines:
        return f"Start it again on every machine, with: {shlex.join(flags)}"
    if any(is_object(config.model.name) or is_object(config.data.source) for config in configs):
        return f"To continue, make the same call with resume=True and out={out!r}."
    if world.size > 1:
        flags += ["--devices", str(world.size)]
    factories = [part for config in configs for part in own_parts(config).values()]
    if not all(is_remembered(part.name, part.options) for part in factories):
        flags.append("--trust-code")
    return f"Continue with: {shlex.join(['fnrobust', command, *flags])}"
