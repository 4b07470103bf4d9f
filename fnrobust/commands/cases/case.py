"""From a caller's choices to what the engine takes: a model, its inputs and the measurements."""

from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ... import evaluation
from ...data.formats.corruptions import Corrupted, open_corruptions
from ...data.options import ReadOptions
from ...errors import InputError
from ...evaluation import (
    Checklist,
    Curve,
    Measurement,
    MinimumRadii,
    Result,
    Robustness,
    Transfer,
    Union,
)
from ...evaluation.measurements.corruptions import Corruptions
from ...evaluation.suites.named import suite_of
from ...goals import Goal
from ...opening import ModelSource, OpenedModel
from ...report.results import CORRUPTED
from ...runs.experiment import is_object
from ...threats import UNIT
from ._corruptions import corruptions_measurement, corruptions_warnings
from ._inputs import Inputs, is_raw, open_with_images, open_with_raw_inputs, output_names
from ._labels import with_labels_read
from ._other_tasks import open_with_own_labels
from ._second_model import SecondModel, open_second_model
from ._targets import aimed
from ._threats import Threat, threats_of, usual_threat
from .choices import DataChoice, MeasurementChoice
from .images import Split, is_pair, options_for
from .proofs import proof_measurement


@dataclass(frozen=True, kw_only=True)
class Case:
    """A model, with the inputs and the measurements to run on it.

    Attributes:
        threats: Those of `attack`.
        attack: The measurement of robustness, or the proof. There is none if all the images are
            corrupted ones.
        own: The user's measurements.
        transfer_source: The model that is attacked in this one's place.
        surrogate: The model that gives this one's gradients.
        queries: The most that may be sent for each image.
    """

    model: OpenedModel
    inputs: Inputs
    threats: list[Threat]
    attack: Measurement[Result] | None
    own: list[Measurement[Any]]
    corruptions: Corruptions | None = None
    transfer_source: SecondModel | None = None
    surrogate: SecondModel | None = None
    queries: int | None = None

    @property
    def counts_queries(self) -> bool:
        return self.queries is not None or self.model.labels_alone


def open_case(
    source: ModelSource, data: DataChoice, wanted: MeasurementChoice, device: torch.device
) -> Case:
    """Open the model and the images, and build the measurements. A run supplies what is None."""
    if not data.preprocess and (source.size or data.crop_fraction):
        raise InputError("--no-preprocess cannot be combined with --size or --crop-fraction.")
    # All that needs neither the model nor the images comes first, so that a mistake shows at once.
    threats = threats_of(wanted, source)
    if not isinstance(threats, str):
        if wanted.proof is not None:
            proof_measurement(wanted.proof, threats)
        for threat in threats:
            evaluation.check_suite(wanted.suite_to_run, threat.model)
    goal, own = wanted.build_goal(), wanted.build_own_measurements()

    if data.data is None:
        data = replace(data, data=_data_of_run(source))
    if data.data is None:
        _refuse_without_data(source, data, wanted)
        return _case_of_corruptions(source, data, wanted, device)

    options = options_for(data.data, source, data.read_entries)
    corrupted = _open_corrupted(wanted, options.for_related_data())
    if is_raw(data.data, UNIT if isinstance(threats, str) else threats[0].model.box):
        model, inputs = open_with_raw_inputs(source, data)
        if goal.reads == "classes" and len(inputs.y):
            model = with_labels_read(model, inputs.x, int(inputs.y.max()) + 1, device)
    elif goal.reads != "classes":
        model, inputs = open_with_own_labels(source, data, goal, device)
    else:
        model, inputs = open_with_images(source, data, options, device)
    if isinstance(threats, str):
        if len(inputs.x.shape) != 4 and wanted.suite_to_run != "clean" and wanted.attacks:
            raise InputError("These inputs are not images, so they need a radius: give eps.")
        threats = [usual_threat(threats, inputs.x.shape)]
    if wanted.target is not None:
        names = output_names(model, inputs, device)
        goal, inputs, threats = aimed(wanted.target, names, inputs, threats, wanted.seed)
    transfer = surrogate = None
    if wanted.transfer_from is not None:
        transfer = open_second_model(wanted.transfer_from, inputs, device, source.trust_code)
    if wanted.surrogate is not None:
        _check_use_of_gradients(wanted, threats)
        surrogate = open_second_model(wanted.surrogate, inputs, device, source.trust_code)
    attack: Measurement[Result]
    if wanted.proof is None:
        robustness = _attack_measurement(wanted, threats, goal, transfer, inputs.left_out)
        attack = Checklist(robustness) if wanted.checklist else robustness
    else:
        attack = proof_measurement(wanted.proof, threats)
    case = Case(
        model=model,
        inputs=inputs,
        threats=threats,
        attack=attack,
        own=own,
        transfer_source=transfer,
        surrogate=surrogate,
        queries=wanted.queries,
    )
    return _with_corruptions(case, corrupted, data, wanted) if corrupted else case


def _case_of_corruptions(
    source: ModelSource, data: DataChoice, wanted: MeasurementChoice, device: torch.device
) -> Case:
    """With no clean images, the first corrupted set shows the images' size and classes."""
    options = options_for(None, source, data.read_entries)
    corrupted = _open_corrupted(wanted, options)
    first = Split(replace(corrupted[0].source, split=CORRUPTED), _corruptions_folder(wanted))
    data = replace(data, data=first, crop_fraction=1.0)
    model, inputs = open_with_images(source, data, options, device)
    inputs = replace(inputs, identities=None, warnings=())
    case = Case(model=model, inputs=inputs, threats=[], attack=None, own=[])
    return _with_corruptions(case, corrupted, data, wanted)


def _corruptions_folder(wanted: MeasurementChoice) -> str:
    assert wanted.corruptions is not None
    return str(Path(wanted.corruptions).expanduser())


def _open_corrupted(wanted: MeasurementChoice, options: ReadOptions) -> list[Corrupted]:
    if wanted.corruptions is None:
        return []
    return open_corruptions(Path(_corruptions_folder(wanted)), options)


def _with_corruptions(
    case: Case, corrupted: list[Corrupted], data: DataChoice, wanted: MeasurementChoice
) -> Case:
    folder = _corruptions_folder(wanted)
    warnings = [*case.inputs.warnings, *corruptions_warnings(folder, corrupted)]
    return replace(
        case,
        inputs=replace(case.inputs, warnings=warnings),
        corruptions=corruptions_measurement(folder, corrupted, case.inputs, data),
    )


def _check_use_of_gradients(wanted: MeasurementChoice, threats: list[Threat]) -> None:
    plans = suite_of(wanted.suite_to_run, threats[0].model).plans
    if not wanted.minimum and all(plan.kind.family == "random" for plan in plans):
        raise InputError("--surrogate would have no effect, as these attacks take no gradient.")


def _attack_measurement(
    wanted: MeasurementChoice,
    threats: list[Threat],
    goal: Goal,
    transfer: SecondModel | None,
    starts: Tensor | None,
) -> Robustness | Curve | Union:
    """The measurement of robustness that the keywords ask for."""
    kind: Any = MinimumRadii if wanted.minimum else Robustness
    if transfer is not None:
        kind = partial(
            Transfer,
            source=transfer.other.model,
            source_name=transfer.other.name,
            source_size=transfer.other.size,
            source_order=transfer.other.order,
            source_code=transfer.other.code,
        )
    members = {}
    for threat, budget in zip(threats, _budgets(wanted, threats), strict=True):
        members[threat.name] = kind(
            threat.model,
            wanted.suite_to_run,
            goal=goal,
            bits=wanted.bits,
            budget=budget,
            queries=None if wanted.queries is None else max(wanted.queries // len(threats), 1),
            starts=starts,
            individual=wanted.individual,
            code=threat.code,
        )
    if len(members) > 1:
        return Union(members)
    (robustness,) = members.values()
    return Curve(robustness, wanted.more_radii) if wanted.more_radii else robustness


def _budgets(wanted: MeasurementChoice, threats: list[Threat]) -> list[float]:
    """In a union, the budget passes over a member whose suite has none, as under L0 and patches."""
    if wanted.budget != 1:
        budgeted = [suite_of(wanted.suite_to_run, threat.model).budgeted for threat in threats]
        if any(budgeted):
            return [wanted.budget if acts else 1.0 for acts in budgeted]
    return [wanted.budget] * len(threats)


def _data_of_run(source: ModelSource) -> Any:
    """The data that the model's run had, or None if it cannot be opened again."""
    if source.run is not None and source.run.data is not None:
        return source.run.data
    recorded = source.recorded("data").get("source")
    return recorded if isinstance(recorded, str) and not is_object(recorded) else None


def _refuse_without_data(source: ModelSource, data: DataChoice, wanted: MeasurementChoice) -> None:
    """Corruptions need no clean images, unless something else is asked for too."""
    if wanted.corruptions is not None:
        names_a_suite = wanted.attacks and wanted.suite != "standard"
        others = [wanted.goal, wanted.measure, data.crop_fraction]
        if names_a_suite or wanted.attack_flags or any(each is not None for each in others):
            raise InputError("These options need clean images. Name them with --data.")
    elif source.subject and source.checkpoint is None:
        raise InputError(
            f"There is no run or checkpoint at {source.subject}. If that is a model's name, "
            "give the images to evaluate it on, with --data."
        )
    else:
        raise InputError("Name the images to evaluate on, with --data.")


def device_for(device: str | torch.device | None, source: ModelSource, data: Any) -> str | None:
    """The user's own module stays where it is. A function gets its inputs where they are."""
    if device is not None:
        return str(device)
    model = source.python_model
    if model is None:
        return None
    tensors: list[Tensor] = list(model.parameters()) if isinstance(model, nn.Module) else []
    if is_pair(data):
        tensors.append(data[0])
    return str(tensors[0].device) if tensors else "cpu"
