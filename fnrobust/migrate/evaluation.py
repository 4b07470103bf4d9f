"""Older states of an evaluation. A state is a SQLite file of named records.

Format 1 has no checksums, and does not say which source files the evaluation ran. Format 2 has
both. Its records gained entries over time, and `clean_margins` makes one that they may lack.
"""

import json
import sqlite3
from typing import Any

NEWEST_FORMAT = 2

UNCHECKED_CODE = (
    "%s comes from fnrobust 0.1, which did not record the model's gradients. The weights and the "
    "clean logits are the same. If the model's code has changed, delete the file."
)


def upgrade_state(database: sqlite3.Connection, code: list[str]) -> None:
    """Bring a state of format 1 to format 2, within the caller's transaction.

    Args:
        code: The digests of today's source files, which the state takes for its own.
    """
    database.execute("ALTER TABLE records ADD COLUMN checksum INTEGER")
    for (text,) in database.execute("SELECT json FROM identity").fetchall():
        identity = {**json.loads(text), "code": code}
        database.execute("UPDATE identity SET json = ?", [json.dumps(identity)])
    database.execute(f"PRAGMA user_version = {NEWEST_FORMAT}")


def clean_margins(logits: Any, classes: Any, labels: Any) -> dict[str, Any]:
    """The record "clean margins" of a state from before goals, when broken meant a wrong class.

    Args:
        logits: The largest logits of each clean image, in falling order, as an array.
        classes: Their classes.
    """
    margins = logits[:, 1:] - logits[:, :1]
    return {
        "unbroken": classes[:, 0] == labels,
        "margin": margins[:, 0],
        "targets": classes[:, 1:],
        "target_margins": margins,
    }


def earlier_descriptions(texts: list[str]) -> list[list[str]]:
    """What a state may have digested of the threat model that these texts describe today.

    A subclass that overrides `project` used to hold its parent's quick methods a second time, so
    their names were listed again, if the parent had its own.
    """
    pair = ["region_of", "project_onto"]
    for end in range(2, len(texts) + 1):
        if texts[end - 2 : end] == pair:
            return [[*texts[:end], *again, *texts[end:]] for again in (pair, pair[:1], pair[1:])]
    return []
