"""The interface of the `autoattack` package, on this library's evaluation."""

import logging
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .. import attacks, evaluation
from ..errors import InputError, choose, unknown
from ..evaluation import Result, Stage
from ..files import check_writable, writing
from ..parallel import World, pick_device
from ..rows import as_floats

log = logging.getLogger("fnrobust")

# The attribute that holds the settings of each attack.
_GROUPS = {
    "apgd-ce": "apgd",
    "apgd-dlr": "apgd",
    "apgd-t": "apgd_targeted",
    "fab": "fab",
    "fab-t": "fab",
    "square": "square",
}
# The keyword of `Stage` for each of those settings.
_KEYWORDS = {
    "n_iter": "steps",
    "n_queries": "steps",
    "n_restarts": "restarts",
    "n_target_classes": "targets",
    "eot_iter": "eot",
    "use_largereps": "large_radii",
}


class _Settings:
    """The budget of one attack. A setting that would have no effect is refused."""

    def __init__(self, name: str, **values: Any) -> None:
        vars(self).update(values, verbose=False, _name=name, _defaults=values)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name not in vars(self):
            known = [each for each in vars(self) if not each.startswith("_")]
            raise unknown(f"setting of {vars(self)['_name']},", name, known)
        vars(self)[name] = value

    def changes(self) -> set[str]:
        """The settings that no longer have their usual value."""
        values = vars(self)
        return {name for name, usual in values["_defaults"].items() if values[name] != usual}


class AutoAttack:
    """AutoAttack (Croce & Hein 2020), with the interface of its authors' package.

    Args:
        model: A module or a function, from images in [0, 1] to logits. A module is run in
            inference mode, whatever its own mode.
        norm: "Linf", "L2" or "L1".
        eps: The radius.
        seed: Of the random draws. None stands for 0, so results always repeat.
        verbose: Print the accuracy after each attack. Warnings are logged either way.
        attacks_to_run: For the custom version: any of "apgd-ce", "apgd-dlr", "apgd-t", "fab",
            "fab-t" and "square". For any version, the attribute can be set afterwards.
        version: "standard", "plus", "rand" or "custom".
        is_tf_model: Must be false.
        device: Where to run. By default where the model is.
        log_path: A file to which the printed lines are added.

    Attributes:
        apgd: Has `n_restarts`, `n_iter`, `eot_iter` and `use_largereps`.
        apgd_targeted: Has those and `n_target_classes`.
        fab: Has `n_restarts`, `n_iter` and `n_target_classes`.
        square: Has `n_queries` and `n_restarts`.
        result: The `evaluation.Result` of the last evaluation.
    """

    apgd: Any
    apgd_targeted: Any
    fab: Any
    square: Any

    def __init__(
        self,
        model: Callable[[Tensor], Any],
        norm: str = "Linf",
        eps: float = 0.3,
        seed: int | None = None,
        verbose: bool = True,
        attacks_to_run: Sequence[str] = (),
        version: str = "standard",
        is_tf_model: bool = False,
        device: str | torch.device | None = None,
        log_path: str | PathLike[str] | None = None,
    ) -> None:
        if is_tf_model:
            raise InputError("Only PyTorch models can be evaluated, so is_tf_model must be false.")
        if attacks_to_run and version != "custom":
            raise InputError("attacks_to_run is for version='custom', as others have their own.")
        self.model, self.norm, self.epsilon, self.seed = model, norm, eps, seed
        self.verbose, self.device, self.log_path = verbose, device, log_path
        self.result: Result | None = None
        self.set_version(version)
        self.attacks_to_run: list[str] = list(attacks_to_run) or self.attacks_to_run
        if log_path is not None:
            check_writable(Path(log_path))

    def set_version(self, version: str = "standard") -> None:
        """Take the attacks and the budgets of a version."""
        restarts = choose("version", version, {"standard": 1, "plus": 5, "rand": 1, "custom": 5})
        self.version = version.lower()
        self.attacks_to_run = self._published()
        large_radii = self.version == "standard" and self._threat().sparse
        self.apgd = _Settings(
            "apgd",
            n_iter=100,
            eot_iter=20 if self.version == "rand" else 1,
            use_largereps=large_radii,
            n_restarts=5 if large_radii else restarts,
        )
        self.apgd_targeted = _Settings(
            "apgd_targeted",
            n_iter=100,
            eot_iter=1,
            use_largereps=large_radii,
            n_restarts=1,
            n_target_classes=5 if large_radii else 9,
        )
        self.fab = _Settings("fab", n_iter=100, n_restarts=restarts, n_target_classes=9)
        self.square = _Settings("square", n_queries=5000, n_restarts=1)

    def run_standard_evaluation(
        self,
        x_orig: Tensor,
        y_orig: Tensor,
        bs: int | None = None,
        return_labels: bool = False,
        state_path: str | PathLike[str] | None = None,
    ) -> Any:
        """Run the attacks in turn, each on the images that still stand.

        Args:
            bs: The batch size. By default it follows from the memory that the model needs.
            return_labels: Also return the class that the model gives each returned image.
            state_path: A file in which to record finished work, and from which to resume.

        Returns:
            An image for each of `x_orig`: an adversarial one if one was found, or else itself.
        """
        stages = self._stages()
        changed = any(getattr(self, group).changes() for group in _GROUPS.values())
        usual = not changed and list(self.attacks_to_run) == self._published()
        result = self._evaluate(x_orig, y_orig, self.version if usual else stages, bs, state_path)
        self._say(f"initial accuracy: {result.clean_accuracy:.2%}")
        for stage in result.stages:
            share = stage.robust_correct / result.n
            self._say(
                f"robust accuracy after {stage.name.upper()}: {share:.2%} ({stage.seconds:.1f} s)"
            )
        self._say(f"robust accuracy: {result.robust_accuracy:.2%}")
        return _attacked(result, x_orig, return_labels)

    def run_standard_evaluation_individual(
        self, x_orig: Tensor, y_orig: Tensor, bs: int | None = None, return_labels: bool = False
    ) -> dict[str, Any]:
        """Run each attack on all the images, and return the images of each by its name."""
        found = {}
        for name, stage in zip(self.attacks_to_run, self._stages(), strict=True):
            result = self._evaluate(x_orig, y_orig, [stage], bs)
            self._say(f"robust accuracy by {name.upper()}: {result.robust_accuracy:.2%}")
            found[name] = _attacked(result, x_orig, return_labels)
        return found

    def clean_accuracy(self, x_orig: Tensor, y_orig: Tensor, bs: int | None = None) -> float:
        """The share of these images that the model gets right."""
        accuracy = self._evaluate(x_orig, y_orig, "clean", bs).clean_accuracy
        self._say(f"clean accuracy: {accuracy:.2%}")
        return accuracy

    def get_logits(self, x: Tensor) -> Any:
        """The model's output."""
        return self.model(x)

    def _threat(self) -> attacks.ThreatModel:
        return attacks.threat_model(self.norm, float(self.epsilon))

    def _published(self) -> list[str]:
        if self.version == "custom":
            return []
        return [str(each.attack) for each in evaluation.SUITES[self.version].stages(self._threat())]

    def _stages(self) -> list[Stage]:
        if not self.attacks_to_run or isinstance(self.attacks_to_run, str):
            raise InputError("Set attacks_to_run to a list, such as ['apgd-ce', 'square'].")
        stages = []
        for name in self.attacks_to_run:
            settings = getattr(self, choose("attack", name, _GROUPS))
            given = {_KEYWORDS[k]: v for k, v in vars(settings).items() if k in _KEYWORDS}
            if not attacks.ATTACKS[name.lower()].targets:
                given.pop("targets", None)
            elif "n_restarts" not in settings.changes():  # Its targets take the place of restarts.
                del given["restarts"]
            stages.append(Stage(name, **given))
        return stages

    def _evaluate(
        self, x: Tensor, y: Tensor, suite: Any, batch_size: int | None, state: Any = None
    ) -> Result:
        device = f"cuda:{self.device}" if isinstance(self.device, int) else self.device
        result = evaluation.evaluate(
            self.model,
            x,
            y,
            self._threat(),
            suite,
            seed=int(self.seed or 0),
            batch_size=batch_size,
            state=state,
            world=None if device is None else World(device=pick_device(str(device))),
        )
        # Scripts pass attacked images to clean_accuracy, which then may well be near chance.
        if suite != "clean":
            self.result = result
            for warning in result.warnings:
                log.warning("%s", warning)
                self._record(f"Warning: {warning}")
        return result

    def _say(self, line: str) -> None:
        if self.verbose:
            print(line)
        self._record(line)

    def _record(self, line: str) -> None:
        if self.log_path is not None:
            with writing(self.log_path), Path(self.log_path).open("a", encoding="utf-8") as file:
                print(line, file=file)


def _attacked(result: Result, x: Tensor, with_labels: bool) -> Any:
    """The adversarial image of each example, or else the clean one, and maybe their classes."""
    x = torch.as_tensor(x).detach()
    images = as_floats(x).clone()
    images = images.to(torch.promote_types(images.dtype, torch.float32))
    for example, image in result.adversarial.items():
        images[example] = image
    return (images, result.predictions.to(x.device)) if with_labels else images
