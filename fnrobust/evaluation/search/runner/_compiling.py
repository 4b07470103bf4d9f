"""Compiling the model and a search's updates, with a check of the first result of each.

If compiling fails or its result differs, it is dropped with a warning, unless it was asked for.
"""

import logging
from collections.abc import Callable, Hashable
from functools import lru_cache, partial
from typing import Any, TypeVar

from torch import Tensor

from .... import tree
from ....errors import RunError
from ....searches import Move, Reading, State
from ....speed.check import error_summary, is_close
from ....speed.compile import compiled
from ....speed.memory import is_out_of_memory
from ....torch_internals.tracing import vary_rows
from ...inputs.outputs import Logits

log = logging.getLogger("fnrobust")

T = TypeVar("T")


class DifferentResult(Exception):
    """A speed-up gave another result than the plain code."""

    def __str__(self) -> str:
        return "its result differs from the plain one"


def readings_agree(found: Reading, expected: Reading) -> bool:
    """Alike, even in bfloat16, where rounding moves many units across the kink of a ReLU."""
    logits_agree = is_close(found.logits, expected.logits, 0.05)
    return logits_agree and is_close(found.grad, expected.grad, 0.3)


def states_agree(found: State, expected: State) -> bool:
    """Alike but for the few choices that rounding decides."""
    return is_close(found, expected, 1e-3, slack=1e-5, outliers=0.05)


class Compiler:
    """Runs passes and updates compiled, for as long as that works.

    Args:
        kind: Describes the model's structure. Models of one kind share compiled code.
        required: The user asked for compilation, so its failure is an error.
        repeatable: The model gives the same result twice, so its results can be compared.
        capturing: Whether a CUDA graph is being captured, when there is no falling back.
    """

    def __init__(
        self,
        *,
        enabled: bool,
        kind: str,
        required: bool,
        repeatable: bool,
        capturing: Callable[[], bool],
    ) -> None:
        self.enabled = enabled
        self._kind = kind
        self._required = required
        self._repeatable = repeatable
        self._capturing = capturing
        self._checked: set[Hashable] = set()

    def check_again(self) -> None:
        """Compare the next result of each compiled function, as for a new search."""
        self._checked.clear()

    def look(self, move: Move, read: Callable[[Logits], Reading], model: Logits) -> Reading:
        """`read(model)`, with the model compiled."""

        def compiled_model(z: Tensor) -> Tensor:
            _allow_any_size(z)
            return _compiled(_call, self._kind)(model, z)

        return self._checked_result(
            ("look", move.gradient),
            quick=partial(read, compiled_model),
            plain=partial(read, model),
            agree=readings_agree if self._repeatable else lambda found, expected: True,
        )

    def update(self, move: Move, state: State, reading: Reading) -> State:
        """`move.update(state, reading)`, compiled."""
        # The arguments that an update binds become inputs, so one function serves every radius.
        function, bound = _unbound(move.update)

        def quick() -> State:
            _allow_any_size((state, reading))
            return _compiled(function, _kinds_of(bound))(*bound, state, reading)

        plain = partial(move.update, state, reading)
        return self._checked_result(("update", id(move)), quick, plain, states_agree)

    def _checked_result(
        self,
        key: Hashable,
        quick: Callable[[], T],
        plain: Callable[[], T],
        agree: Callable[[T, T], bool],
    ) -> T:
        try:
            found = quick()
            if key not in self._checked and not agree(found, plain()):
                raise DifferentResult
        except Exception as error:
            if is_out_of_memory(error) or self._capturing():
                raise
            expected = plain()  # A fault of the model's or the attack's own shows here.
            problem = error_summary(error)
            if self._required:
                raise RunError(f"Compiling failed ({problem}). Evaluate without it.") from error
            log.warning("Compiling failed (%s), so the attacks run without it.", problem)
            self.enabled = False
            return expected
        self._checked.add(key)
        return found


def _unbound(function: Callable[..., Any]) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """The function inside a `partial`, and the leading arguments that it was given."""
    if isinstance(function, partial) and not function.keywords:
        return function.func, function.args
    return function, ()


def _kinds_of(arguments: tuple[Any, ...]) -> str:
    """What tells apart the uses of one update that would each need their own compiled code."""
    kinds = []
    for argument in arguments:
        if isinstance(argument, partial):
            kinds.append(f"{getattr(argument.func, '__name__', '')}({_kinds_of(argument.args)})")
        else:
            kinds.append(str(type(argument)))
    return ", ".join(kinds)


def _allow_any_size(rows: object) -> None:
    for leaf in tree.leaves(rows):
        vary_rows(leaf)


def _call(model: Logits, z: Tensor) -> Tensor:
    return model(z)


@lru_cache(64)
def _compiled(function: Callable[..., Any], kind: str) -> Callable[..., Any]:
    """`kind` is only a key: each kind has its own allowance of recompilations."""
    return compiled(function, dynamic=None)
