"""Branch and bound: split ReLUs into on and off, depth first, until every domain is closed."""

from __future__ import annotations

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ._collapse import is_past
from ._dual import Domains, Problem, bound, tune
from ._linear_program import is_small, solve
from ._verdict import Verdict

Attack = Callable[[Tensor], Tensor | None]
"""From some images at which to start, to an adversarial image or None."""

_HOPEFUL_SPLITS = 64
_STARTS = 8


def branch(problem: Problem, roots: Domains, attack: Attack, deadline: float) -> Verdict:
    """Prove that each root's objective is positive, or find an adversarial image."""
    out_of_time = partial(is_past, deadline)
    domains = tune(problem, roots, steps=20, rate=0.4, out_of_time=out_of_time)
    stack: list[Domains] = []  # Open domains, each with its next split already made.
    turn = 0
    while True:
        value, coefficients, gains = bound(problem, domains)
        is_open = value <= 0

        # Where even the best splits would not close a domain, only an exact solver can help.
        hope = gains.topk(min(_HOPEFUL_SPLITS, problem.units), 0).values.relu().sum(0)
        is_stuck = ~(value + hope > 0)
        if is_open.any() and turn.bit_count() <= 1:
            hardest = coefficients[:, value.argsort()[:_STARTS]]
            adversarial = attack(problem.region.minimiser(problem.as_images(hardest)[None])[0])
            if adversarial is not None:
                return Verdict(adversarial=adversarial)
        for column in is_stuck.nonzero()[:, 0].tolist():
            if not is_small(problem) or out_of_time():
                return Verdict()
            domain = domains.take(slice(column, column + 1))
            is_closed, image = solve(problem, domain, deadline - time.monotonic())
            if is_closed:
                is_open[column] = False
                continue
            adversarial = attack(image)
            if adversarial is not None or not (gains[:, column] >= 0).any():
                return Verdict(adversarial=adversarial)

        if is_open.any():
            order = value.argsort(descending=True)  # The hardest goes on top of the stack.
            stack.append(_children(domains, order[is_open[order]], gains.argmax(0)))
        if not stack:
            return Verdict("branching" if turn else "slopes")
        if out_of_time():
            return Verdict()
        children = _pop(stack, problem.batch_size)
        domains = tune(problem, children, steps=6, rate=0.1, out_of_time=out_of_time)
        turn += 1


def _children(domains: Domains, parents: Tensor, units: Tensor) -> Domains:
    """Two for each parent: its unit is on in the first, and off in the second."""
    parents = parents.repeat_interleave(2)
    children, columns = domains.take(parents), torch.arange(len(parents), device=parents.device)
    children.sides[units[parents], columns] = 1.0 - 2 * (columns % 2)
    return children


def _pop(stack: list[Domains], count: int) -> Domains:
    """Take `count` domains off the top, or all if there are fewer."""
    domains = stack.pop()
    while stack and domains.size < count:
        domains = stack.pop().join(domains)
    if domains.size > count:
        stack.append(domains.take(slice(None, -count)))
    return domains.take(slice(-count, None))
