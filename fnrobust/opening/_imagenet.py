"""Matching a data set's classes to the outputs of an ImageNet classifier. timm has the tables."""

import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ..data.labels import numerals, spelt_as

_WORDNET_ID = re.compile(r"n\d{8}")
_PLACEHOLDER = re.compile(r"(LABEL_)?\d+")
_FEWEST_OUTPUTS = 1000
_AGREEMENT = 0.9  # Published lists of ImageNet's names differ in a few spellings.


class _Synsets(NamedTuple):
    """For each output, an id such as "n01440764", and its words, such as "tench, Tinca tinca"."""

    ids: tuple[str, ...]
    words: tuple[str, ...]


def imagenet_outputs(outputs: Sequence[str] | int, classes: Sequence[str]) -> Sequence[str] | int:
    """A model's outputs, named as the data names them, if both have ImageNet's classes.

    The data may have only some of them, and name them by WordNet id or in words. Any other model
    keeps its outputs as they are.

    Args:
        outputs: Their names, or else their number.
        classes: Those of the data.
    """
    if not isinstance(outputs, int):
        return with_imagenet_names(tuple(outputs), classes)
    names = with_imagenet_names(numerals(outputs), classes)
    return outputs if _are_placeholders(names) else names


def with_imagenet_names(labels: tuple[str, ...], classes: Sequence[str]) -> tuple[str, ...]:
    """`imagenet_outputs`, for outputs that have labels, or placeholders such as "LABEL_0"."""
    if set(classes) <= set(labels) or _are_placeholders(classes):
        return labels
    by_id = any(_WORDNET_ID.fullmatch(name) for name in classes)
    as_many = len(classes) == len(labels)  # Such classes can also be taken in their order.
    if _are_placeholders(labels):
        synsets = None if as_many and not by_id else _synsets(len(labels))
    else:
        synsets = _synsets_named(labels)
        if synsets is None and by_id:
            return _with_ids(labels, classes)
    if synsets is None:
        return labels
    names = synsets.ids if by_id else spelt_as(synsets.words, classes)
    if set(classes) <= set(names):
        return names
    # With these names, the error says which id is not among the model's.
    return names if by_id and not as_many else labels


def _are_placeholders(names: Sequence[str]) -> bool:
    return all(_PLACEHOLDER.fullmatch(name) for name in names)


@cache
def _synsets(count: int) -> _Synsets | None:
    """Those of the version of ImageNet that has this many classes, in its usual order."""
    if count < _FEWEST_OUTPUTS:
        return None
    from timm.data import ImageNetInfo, infer_imagenet_subset

    subset = infer_imagenet_subset({"num_classes": count})
    if subset is None:
        return None
    table = ImageNetInfo(subset)
    return _Synsets(tuple(table.label_names()), tuple(table.label_descriptions()))


def _synsets_named(labels: tuple[str, ...]) -> _Synsets | None:
    """Those that the labels name, in order. TensorFlow's models have a background class first."""
    for extra in (0, 1):  # The number of classes in front of ImageNet's.
        synsets = _synsets(len(labels) - extra)
        if synsets is None:
            continue
        rows = zip(labels[extra:], synsets.ids, synsets.words, strict=True)
        agreeing = [label for label, id_, words in rows if _parts(label) & {id_, *_parts(words)}]
        if len(agreeing) >= _AGREEMENT * len(labels):
            return _Synsets(labels[:extra] + synsets.ids, labels[:extra] + synsets.words)
    return None


def _with_ids(labels: tuple[str, ...], ids: Sequence[str]) -> tuple[str, ...]:
    """Labels in any order, with each id in the place of its words, if all the ids have one."""
    synsets = _synsets(_FEWEST_OUTPUTS)
    assert synsets is not None
    words = dict(zip(synsets.ids, synsets.words, strict=True))
    names = list(labels)
    parts = [_parts(label) for label in labels]
    for each in ids:
        wanted = _parts(words.get(each, each))
        places = [place for place, own in enumerate(parts) if own <= wanted]
        if len(places) == 1:
            names[places[0]] = each
    return tuple(names) if set(ids) <= set(names) else labels


def _parts(label: str) -> set[str]:
    """The names between a label's commas, in one spelling."""
    return {part.strip() for part in label.casefold().replace("_", " ").split(",")}
