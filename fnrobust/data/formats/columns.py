"""Which of some columns, arrays or keys holds the images, and which the labels."""

import re
from collections.abc import Sequence
from functools import lru_cache

from .._names import words
from ..options import Ambiguous, ReadOptions, read_flag

_OF_LABELS = frozenset(
    {"label", "labels", "class", "category", "target", "targets", "gt", "truth"}
    | {"truelabel", "trueclass", "targetlabel", "targetclass", "groundtruth"}
)
_ABOUT_LABELS = frozenset(
    {"name", "names", "text", "str", "size", "weight", "weights", "source", "count", "map"}
    | {"num", "n"}
)
"""A heading such as `label_name` describes the column `label`, and is no rival to it."""


def label_column(
    where: object,
    names: Sequence[str],
    usual: Sequence[str],
    options: ReadOptions,
    *,
    spare: Sequence[int] = (),
) -> int | None:
    """The place of the labels among `names`, or None if none of those sounds like labels.

    Args:
        usual: The names that labels have in this format, in lower case and with letters alone.
        spare: Columns that have no other use. A `target` beside one may be an attack's target.
    """
    named = options.named_column("label", where, names)
    if named is not None:
        return named
    known = with_names(tuple(names), tuple(usual))
    if options.guess:
        return known[0] if known else None
    rivals = {*known, *_like_labels(tuple(names))}
    if len(rivals) == 1 and known and letters(names[known[0]]).startswith("target"):
        rivals |= set(spare)
    if len(rivals) > 1:
        raise undecided("label", where, [names[i] for i in sorted(rivals)])
    return known[0] if known else None


def image_column(
    where: object, names: Sequence[str], candidates: Sequence[int], options: ReadOptions
) -> int | None:
    """The place of the images among `names`: the one that is named, or the only candidate."""
    named = options.named_column("image", where, names)
    if named is not None:
        return named
    if len(candidates) > 1 and not options.guess:
        raise undecided("image", where, [names[i] for i in sorted(candidates)])
    return candidates[0] if candidates else None


def undecided(key: str, where: object, names: Sequence[str]) -> Ambiguous:
    """The error for several columns that could each hold the images, or the labels."""
    others = ", ".join(map(repr, names[:-1][:10]))
    return Ambiguous(
        f"The {key}s of {where} could be {others} or {names[-1]!r}. Say which, as in "
        f"{read_flag(key, names[0])}."
    )


@lru_cache(64)  # A Dataset of dictionaries asks for each of its examples.
def with_names(names: tuple[str, ...], usual: tuple[str, ...]) -> tuple[int, ...]:
    """The places of the names that are among `usual`, in the order of those."""
    plain = [letters(name) for name in names]
    return tuple(i for wanted in usual for i, name in enumerate(plain) if name == wanted)


def letters(name: str) -> str:
    """A heading in lower case, with only its letters."""
    return re.sub("[^a-z]", "", name.lower())


@lru_cache(64)
def _like_labels(names: tuple[str, ...]) -> tuple[int, ...]:
    """The places of the names that have a word such as `label` or `class` in them."""
    has_label_column = bool(with_names(names, ("label", "labels")))
    places = []
    for i, name in enumerate(names):
        parts = set(words(name))
        describes_labels = has_label_column and bool(parts & _ABOUT_LABELS)
        if parts & _OF_LABELS and not describes_labels:
            places.append(i)
    return tuple(places)
