"""The words by which people name splits, in the names of folders, files and arrays."""

import re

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
    found = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())
    joined = [match.groups() if (match := _JOINED.fullmatch(w)) else (w,) for w in found]
    return [word for parts in joined for word in parts if word]


def split_in(name: str) -> str | None:
    """The first split that a name mentions: "train", "val" or "test"."""
    return next((SPLITS[word] for word in words(name) if word in SPLITS), None)
