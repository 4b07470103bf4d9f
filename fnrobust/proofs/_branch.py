"""Branch and bound: split ReLUs into on and off, depth first, until every domain is closed."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._deadline import Deadline
from ._dual import Domains, Problem, bound, tune
from ._linear_program import is_small, solve
from ._verdict import Verdict

Attack = Callable[[Tensor], Tensor | None]
"""From some images at which to start, to an adversarial image or None."""

_HOPEFUL_SPLITS = 64  # A domain that needs more splits than this is not worth the wait.
_TURNS_PER_ATTACK = 8
_ATTACKED_DOMAINS = 8


def branch(problem: Problem, roots: Domains, attack: Attack, deadline: Deadline) -> Verdict:
    """Prove that each root's objective is positive, or find an adversarial image."""
    domains = tune(problem, roots, deadline, steps=20, rate=0.4)
    stack: list[Domains] = []  # Children that wait for their bounds.
    turn = 0
    while True:
        value, gains = bound(problem, domains)
        is_open = value <= 0

        if is_open.any() and turn % _TURNS_PER_ATTACK == 0:
            # Tuning moves each point toward the input at which its bound is least.
            hardest = domains.point[:, value.argsort()[:_ATTACKED_DOMAINS]]
            adversarial = attack(problem.images_at(hardest * problem.radius))
            if adversarial is not None:
                return Verdict(adversarial=adversarial)

        for column in _beyond_splitting(value, gains):
            if not is_small(problem) or deadline.has_passed():
                return Verdict()
            is_closed, image = solve(problem, domains.take(slice(column, column + 1)), deadline)
            if is_closed:
                is_open[column] = False
                continue
            adversarial, is_fully_split = attack(image), (gains[:, column] < 0).all()
            if adversarial is not None or is_fully_split:
                return Verdict(adversarial=adversarial)

        if is_open.any():
            order = value.argsort(descending=True)  # The hardest goes on top of the stack.
            stack.append(_children(domains, order[is_open[order]], gains))
        if not stack:
            return Verdict("branching" if turn else "slopes")
        if deadline.has_passed():
            return Verdict()
        domains = tune(problem, _pop(stack, problem.batch_size), deadline, steps=6, rate=0.1)
        turn += 1


def _beyond_splitting(value: Tensor, gains: Tensor) -> list[int]:
    """The domains that even the best splits together would not close. They need an exact solver."""
    hope = gains.topk(min(_HOPEFUL_SPLITS, len(gains)), 0).values.relu().sum(0)
    return (~(value + hope > 0)).nonzero()[:, 0].tolist()


def _children(domains: Domains, parents: Tensor, gains: Tensor) -> Domains:
    """Two for each parent: its most promising unit is on in the first, and off in the second."""
    # A cut has already won back about half of its unit's gain.
    units = (gains * (1 - domains.choices.cut / 2)).argmax(0)
    parents = parents.repeat_interleave(2)
    children, columns = domains.take(parents), torch.arange(len(parents), device=parents.device)
    children.sides[units[parents], columns] = (1 - 2 * (columns % 2)).to(children.sides.dtype)
    return children


def _pop(stack: list[Domains], count: int) -> Domains:
    """Take `count` domains off the top, or all if there are fewer."""
    domains = stack.pop()
    while stack and domains.size < count:
        domains = stack.pop().join(domains)
    if domains.size > count:
        stack.append(domains.take(slice(None, -count)))
    return domains.take(slice(-count, None))
