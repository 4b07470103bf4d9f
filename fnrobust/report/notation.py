"""How papers write things: norms, radii, and formulas in names."""

import re
from collections.abc import Callable

from ..errors import printable

FORMULA = re.compile(r"(?<!\\)(\$[^$]+\$)")

_SUBSCRIPTS = {"linf": ("∞", r"\infty"), "l2": ("₂", "2"), "l1": ("₁", "1"), "l0": ("₀", "0")}
_THREAT_NAME = re.compile(r"\b(linf|l2|l1|l0|patch) ([\d.][^\s,]*)")
_LONG = 6  # The characters of a radius that nobody would type.

NORMS_IN_TEX = {f"ℓ{sign}": rf"$\ell_{tex}$" for sign, tex in _SUBSCRIPTS.values()}


class Math(str):
    """Text in which what stands between dollar signs is TeX. Any other text holds no formulas."""


def escaped(text: str, escape: Callable[[str], str]) -> str:
    """The text after `escape`, but for the formulas of `Math`. Control characters are spelt out."""
    if not isinstance(text, Math):
        return escape(printable(text))
    parts = FORMULA.split(printable(text))
    return "".join(part if place % 2 else escape(part) for place, part in enumerate(parts))


def radius_label(norm: str) -> str:
    """For the axis of a chart."""
    if norm in _SUBSCRIPTS:
        return Math(rf"Radius ($\ell_{_SUBSCRIPTS[norm][1]}$)")
    return f"Radius ({norm})"


def with_symbols(text: str) -> str:
    """The text with each name of a threat model, such as "linf 8/255", as "ℓ∞ (ε = 8/255)"."""

    def written(match: re.Match[str]) -> str:
        norm, radius = match.groups()
        if norm == "patch":
            return f"{radius}×{radius} patch"
        if norm == "linf" and re.fullmatch(rf"0\.\d{{{_LONG},}}", radius):
            radius = in_levels(float(radius)) or radius
        return f"ℓ{_SUBSCRIPTS[norm][0]} (ε = {radius})"

    return _THREAT_NAME.sub(written, text)


def in_levels(radius: float) -> str | None:
    """Such as "8/255", if the radius is a whole number of grey levels."""
    levels = round(255 * radius)
    return f"{levels}/255" if abs(255 * radius - levels) < 1e-3 else None
