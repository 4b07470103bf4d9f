"""The usual measurement: a suite of attacks under one threat model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...errors import InputError, check_range
from ...goals import MISCLASSIFICATION, Goal, Reads
from ...threats import THREAT_MODELS, ThreatModel, check_8_bit
from ..engine.engine import INSPECTED_IMAGES, Engine, Measurement
from ..engine.identity import (
    PROBED_IMAGES,
    content_digest,
    earlier_digests,
    model_probe,
    settings_digest,
)
from ..engine.options import Options
from ..engine.state import ROBUSTNESS
from ..inputs.examples import Examples
from ..inputs.threats import (
    at_radii,
    check_threat,
    for_examples,
    for_first,
    is_usual,
    largest_radius,
)
from ..result import Result
from ..search.context import Context
from ..search.finds import Store
from ..search.gradients import SAMPLE, check_can_move, survey
from ..search.runner import Runner
from ..search.setup import exact_runner, quick_runner
from ..search.verdicts import Verdicts
from ..suites import checks
from ..suites.adapt import averaged, fit
from ..suites.cascade import Cascade
from ..suites.named import check_abilities, suite_of
from ..suites.queries import Querying, for_queries
from ..suites.run import run_suite
from ..suites.suite import Choice, Suite, qualified
from ._clean import clean_pass
from ._result import result_of

_TARGETS = 9  # The targets that are kept for attacks that follow up a suite.
_WITHOUT_GRADIENTS = "random", "label", "transfer"  # Of the model itself.


@dataclass(frozen=True)
class Robustness(Measurement[Result]):
    """Attack the model, and count the examples that withstand every attack.

    The suite adapts to a model that is randomised, masks its gradients or ends in a softmax. If
    none of its attacks could move the images, it is refused.

    Attributes:
        suite: A name from `SUITES`, or a list of suites, attacks and stages.
        goal: What counts as broken. By default any wrong class.
        bits: With 8, only images that a file can hold count. The clean ones must be such too.
        budget: Scales the passes of the strong suite, and of the search for minimum radii.
        queries: The most to send for each image. The model is then only queried, as it is if it
            gives labels alone.
        starts: Images from which a search by labels may start, such as some of a target's class.
        individual: Run each attack on all the correct examples, to compare the attacks.
        code: Digests of anything behind the threat model that must not change before resuming.
    """

    threat: ThreatModel
    suite: Choice = "standard"
    _: KW_ONLY
    goal: Goal = MISCLASSIFICATION
    bits: int | None = None
    budget: float = 1.0
    queries: int | None = None
    starts: Tensor | None = field(default=None, repr=False)
    individual: bool = False
    code: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not isinstance(self.threat, ThreatModel):
            raise InputError("threat must be a threat model, such as attacks.linf(8 / 255).")
        if not isinstance(self.goal, Goal):
            raise InputError(f"goal must be a goals.Goal, but is {self.goal!r}.")
        check_range("budget", self.budget, at_least=0.01, at_most=1000)
        check_range("queries", self.queries, at_least=1, at_most=10**6)
        if self.bits not in (None, 8):
            raise InputError(f"bits can only be 8, but is {self.bits!r}.")
        if self.bits:
            check_8_bit(self.threat)

    @property
    def name(self) -> str:
        return ROBUSTNESS

    @property
    def reads(self) -> Reads:
        return self.goal.reads

    def check(self, examples: Examples, options: Options) -> None:
        self.check_at((), examples)

    def run(self, engine: Engine) -> Result:
        (result,) = self.run_at((), engine)
        return result

    def check_at(self, radii: Sequence[float], examples: Examples) -> None:
        """Refuse what cannot work at its own radius and at these, whatever the model."""
        suite = self._chosen_suite()
        if self.budget != 1 and not suite.budgeted:
            raise InputError("A budget acts only on the strong suite and on minimum radii.")
        examples = examples.under(self.threat, self.goal)
        threats = at_radii(self.threat, radii, examples.shape)
        if self.bits and not examples.are_8_bit():
            raise InputError(
                "With 8 bits the clean images must have 8 bits too, but some pixels are no "
                "multiples of 1/255. Give them as uint8, or round them: (x * 255).round() / 255."
            )
        if self.individual and (suite.adaptive or len(threats) > 1):
            raise InputError(
                "Individual attacks cannot be combined with the fast suite, the strong suite, "
                "minimum radii or more radii."
            )
        _check_fixed_attacks(suite, threats, examples)
        x = examples.first(PROBED_IMAGES, examples.device)
        check_abilities(suite, for_first(threats[-1], x[:1], examples.shape), x[:1])
        if not is_usual(threats[-1]):
            check_threat(for_first(threats[-1], x, examples.shape), x)

    def run_at(self, radii: Sequence[float], engine: Engine) -> list[Result]:
        """The result at its own radius and at each of these, in rising order."""
        model, options, batching = engine.model, engine.options, engine.batching
        examples = engine.examples.under(self.threat, self.goal)
        threats = at_radii(self.threat, radii, examples.shape)
        (own_threat,) = at_radii(self.threat, (), examples.shape)
        self.goal.check_labels(examples.y, model.classes)
        if model.randomised and self.goal.reads != "classes":
            raise InputError(
                f"The model is randomised, and the goal {self.goal.name} has no class to vote on. "
                "Fix its random draws, or have it return the mean of some fixed ones."
            )

        # 1. Fit the suite to the model, and refuse it if it could not succeed.
        suite = self._for_queries(self._suite_for(engine), engine, threats)
        suite = self._labelled(suite, threats[-1], options)
        _check_searchable(suite, model.outputs.fault)
        available = _count_targets(engine, examples, self.goal)
        suite = fit(suite, self.goal, model.classes, targets=available)
        identity = self._identity(engine, examples, threats, suite)
        if model.randomised:
            suite = averaged(suite, threats[-1], targets=available)
        exact, quick = self._runners(engine, examples, suite)
        # A message for later, in case no attack turns out to move the images.
        refusal = self._check_gradients(engine, examples, suite, threats[-1], exact)

        # 2. Classify the clean images, and see whether recorded work still holds.
        journal = engine.open_journal(identity, {"threat model": earlier_digests(own_threat)})
        x = examples.first(PROBED_IMAGES, engine.world.device)
        probe = model_probe(model, for_first(threats[-1], x, examples.shape), x)
        targets = max([_TARGETS, *(plan.targets for plan in suite.plans)])
        clean = clean_pass(engine, examples, self.goal, journal, probe, targets=targets)
        if not model.randomised:
            _check_searchable(suite, model.outputs.fault_in(clean.logits))

        # 3. Look at the gradients of some correct examples.
        uses_gradients = any(plan.kind.family not in _WITHOUT_GRADIENTS for plan in suite.plans)
        sample = clean.margins.unbroken.nonzero().flatten()[: SAMPLE if uses_gradients else 0]
        gradients = survey(exact, examples, sample, own_threat, batching, self.goal)
        faulty = gradients.flat | gradients.saturated | gradients.not_finite

        # 4. Attack.
        context = Context(
            examples=examples,
            goal=self.goal,
            verdicts=Verdicts(engine, self.goal, eight_bit=self.bits == 8),
            exact=exact,
            quick=quick,
            classes=model.classes,
            batching=batching,
            seed=options.seed,
            journal=journal,
            store=Store(examples.shape[1:]),
            keep=options.keep_images,
            clean=clean.margins,
            suspect=bool(faulty.any()) or not model.is_plain,
            outputs=model.outputs,
            refusal=refusal,
            budget=self.budget,
            queried=suite.queried,
        )
        with batching.holding(quick.release):
            cascades = run_suite(context, suite, threats, self.individual, engine.report)
        warnings = [*checks.of_model(model), *checks.of_gradients(gradients), *suite.warnings]
        results = [result_of(cascade, engine, suite, clean, warnings) for cascade in cascades]
        return [self._completed(result, cascades[-1]) for result in results]

    # `MinimumRadii` and `Transfer` override the next four.

    def _chosen_suite(self) -> Suite:
        """The suite, as far as it is known without the model."""
        return suite_of(self.suite, self.threat)

    def _suite_for(self, engine: Engine) -> Suite:
        return self._chosen_suite()

    def _code(self, options: Options) -> list[str]:
        return [*self.code, *options.code]

    def _completed(self, result: Result, last: Cascade) -> Result:
        return result

    def _for_queries(self, suite: Suite, engine: Engine, threats: list[ThreatModel]) -> Suite:
        querying = Querying(
            model=engine.model,
            threat=threats[-1],
            goal=self.goal,
            queries=self.queries,
            images=engine.examples.n,
            radii=len(threats),
            starts=self.starts,
        )
        suite, options = for_queries(suite, querying), engine.options
        if suite.queried and (
            self.budget != 1 or options.precision != "float32" or options.compile
        ):
            raise InputError(
                "This model is only queried, so --budget, --precision and --compile would have no "
                "effect. Set the work with --queries."
            )
        return suite

    def _labelled(self, suite: Suite, threat: ThreatModel, options: Options) -> Suite:
        """The suite, with a title that says where it departs from the published attacks."""
        if not suite.plans:
            return suite
        if threat.norm in THREAT_MODELS and not is_usual(threat):
            suite = qualified(suite, f"under a variant of {threat.norm}")
        elif suite.autoattack and not is_usual(threat):
            suite = qualified(suite, f"under {threat.norm}")
        if self.goal != MISCLASSIFICATION:
            suite = qualified(suite, f"with the goal {self.goal.name}")
        if self.bits:
            suite = qualified(suite, f"in {self.bits} bits")
        if options.surrogate is not None:
            suite = qualified(suite, f"with gradients from {options.surrogate.name}")
        if options.precision != "float32":
            suite = qualified(suite, f"searched in {options.precision}")
        return suite

    def _runners(self, engine: Engine, examples: Examples, suite: Suite) -> tuple[Runner, Runner]:
        """The exact runner, and the quick one that searches first."""
        passes = self.budget * (examples.n // engine.world.size) * suite.expected_passes

        def build() -> tuple[Runner, Runner]:
            x = examples.first(min(engine.batching.size, INSPECTED_IMAGES), engine.world.device)
            if suite.queried:  # Trying other forms of the model would take queries.
                plain = exact_runner(engine.model, x, ())
                return plain, plain
            exact = exact_runner(engine.model, x, suite.plans)
            quick = quick_runner(engine.model, x, suite.plans, exact, engine.options, passes=passes)
            return exact, quick

        return engine.batching.locally(build)

    def _check_gradients(
        self, engine: Engine, examples: Examples, suite: Suite, threat: ThreatModel, exact: Runner
    ) -> str | None:
        """`check_can_move` on the first examples, if anything is to move."""
        has_room = largest_radius(threat) > 0 or any(plan.minimal for plan in suite.plans)
        if not suite.plans or suite.queried or not has_room or engine.model.outputs.constant:
            return None
        rows = torch.arange(min(examples.n, INSPECTED_IMAGES))
        gradients = survey(exact, examples, rows, threat, engine.batching, self.goal)
        return check_can_move(suite.plans, threat, examples.shape, gradients, engine.model)

    def _identity(
        self, engine: Engine, examples: Examples, threats: list[ThreatModel], suite: Suite
    ) -> dict[str, Any]:
        """What must be the same for work to be resumed. Stored states hold these very values."""
        (threat,) = at_radii(self.threat, (), examples.shape)
        identity: dict[str, Any] = {
            "data": examples.hash,
            "norm": threat.norm,
            "radius": [largest_radius(each) for each in threats],
            "threat model": None if is_usual(threat) else content_digest(threat),
            "goal": None if self.goal == MISCLASSIFICATION else settings_digest(self.goal),
            "bits": self.bits,
            "attacks": _described(suite, self.individual),
            "code": self._code(engine.options),
            "precision": engine.options.precision,
            "images kept": engine.options.keep_images,
        }
        if suite.budgeted:
            identity["budget"] = float(self.budget)
            identity["minimum"] = any(plan.minimal for plan in suite.plans)
        return identity


def _check_fixed_attacks(suite: Suite, threats: list[ThreatModel], examples: Examples) -> None:
    """Refuse an attack with a threat model built in, where it would have to follow several."""
    remedy = "Give it as Stage(build=...), with a function from the threat model to the attack."
    # `for_examples` returns the threat model itself, unless it has a radius or box for each image.
    differs_by_batch = for_examples(threats[0], torch.arange(1), examples.shape) is not threats[0]
    for plan in suite.plans:
        if not plan.follows and differs_by_batch:
            raise InputError(f"{plan.name} cannot know the threat model of each batch. {remedy}")
        if not plan.follows and len(threats) > 1:
            raise InputError(f"{plan.name} would be the same attack at every radius. {remedy}")


def _check_searchable(suite: Suite, fault: str | None) -> None:
    """Refuse outputs that no search can follow. Transfer, or the user's function, may need none."""
    on_model = [plan for plan in suite.plans if plan.kind.family not in ("label", "transfer")]
    if fault and any(plan.steps or plan.packaged for plan in on_model):
        raise InputError(fault)


def _count_targets(engine: Engine, examples: Examples, goal: Goal) -> int:
    """How many targets the goal has for an example."""
    return goal.targets(torch.zeros(1, engine.model.classes), examples.y[:1]).shape[1]


def _described(suite: Suite, individual: bool) -> list[Any]:
    """The suite as journals have it. The user's own code is identified stage by stage."""
    description: list[Any] = [suite.name, individual]
    for plan in suite.plans:
        attack = plan.stream.rpartition("/")[0]
        loss = plan.loss if isinstance(plan.loss, str) else None
        budget = plan.steps, plan.restarts, plan.targets, plan.eot, plan.large_radii
        # The second place is unused, and stays so that stored states compare equal.
        description.append([attack, None, loss, *budget, plan.stream])
    if suite.name == "custom":
        description += suite.adaptive
    return description
