"""Where each measurement of an evaluation keeps its finished work."""

from collections import Counter
from pathlib import Path
from typing import Any

from ...parallel import World
from .journal import CachedJournal, Earlier, Journal
from .options import Options

ROBUSTNESS = "robustness"
"""The name of the usual measurement, whose journal is the state file itself."""


class Journals:
    """Opens a journal for each measurement. Only rank 0 keeps any.

    Those in the cache stay until all measurements are complete, so an interruption of a later one
    repeats no earlier one.
    """

    def __init__(self, options: Options, world: World) -> None:
        self._options = options
        self._world = world
        self._opened: list[Journal] = []
        self._counts: Counter[str] = Counter()

    def open(self, name: str, identity: dict[str, Any], earlier: Earlier | None) -> Journal:
        """The journal of the next measurement of this name. Every process must call this."""
        state, cache = self._options.state, self._options.cache
        self._counts[name] += 1
        with self._world.together():
            if self._world.rank == 0 and cache is not None:
                self._opened.append(CachedJournal(cache, identity))
            elif self._world.rank == 0 and state is not None:
                self._opened.append(Journal(self._file(Path(state), name), identity, earlier))
            else:
                self._opened.append(Journal(None, identity))
        return self._opened[-1]

    def finish(self) -> None:
        """Every measurement is complete."""
        for journal in self._opened:
            journal.finish()

    def close(self) -> None:
        for journal in self._opened:
            journal.close()

    def _file(self, state: Path, name: str) -> Path:
        """FILE, FILE.2, … for robustness, and FILE.NAME, FILE.NAME.2, … for other measurements."""
        parts = [state.name]
        if name != ROBUSTNESS:
            parts.append(name)
        if self._counts[name] > 1:
            parts.append(str(self._counts[name]))
        return state.with_name(".".join(parts))
