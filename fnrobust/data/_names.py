"""The names of folders, files and arrays: which split they mention, and whether paths agree."""

import re
from collections.abc import Sequence

SPLITS = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}

_JOINED = re.compile(rf"(x|y)?({'|'.join(SPLITS)})(x|y|set|data|images|labels)?")


def words(name: str) -> list[str]:
    """The words of `seg_train`, `TrainSet`, `xtest` or `val2017`, in lower case."""
    spaced = re.sub("(?<=[a-z])(?=[A-Z])", " ", name)
    found = []
    for word in re.findall("[a-z]+", spaced.lower()):
        if joined := _JOINED.fullmatch(word):
            found += [part for part in joined.groups() if part]
        else:
            found.append(word)
    return found


def split_in(name: str) -> str | None:
    """The first split that a name mentions: "train", "val" or "test"."""
    return next((SPLITS[word] for word in words(name) if word in SPLITS), None)


def end_alike(folders: Sequence[str], others: Sequence[str]) -> bool:
    """Whether the shorter of two paths is the end of the longer."""
    return all(a == b for a, b in zip(reversed(folders), reversed(others), strict=False))
