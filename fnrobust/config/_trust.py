"""The code that a stored configuration names, which it cannot authorise by itself."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from ..plugins import is_factory
from ..runs.trust import authorise
from ._schema import PARTS, Config
from ._values import table_entry

if TYPE_CHECKING:
    from .layers import Layer


class StoredName(str):
    """A factory's name that came from a run's file at `origin`, with these `options`."""

    origin: str
    options: dict[str, Any]


def stored_names(layers: "list[Layer]") -> Iterator[tuple[str, StoredName]]:
    """The options whose factory only a stored file asks for."""
    for key, table in PARTS.items():
        options: dict[str, Any] = {}
        name, origin = None, None
        for values, _, stored_at, _ in layers:
            name, origin = (values[key], stored_at) if key in values else (name, origin)
            for each, value in values.items() if stored_at else ():
                entry = table_entry(each)
                if each == table or (entry and entry[0] == table):
                    options = {**options, entry[1]: value} if entry else value
        if origin is not None and is_factory(name):
            stored = StoredName(name)
            stored.origin, stored.options = origin, options
            yield key, stored


def check_trust(config: Config, trust_code: bool) -> None:
    """Refuse such code, unless the user made the run or says that it is trusted."""
    for section, _, option in (key.partition(".") for key in PARTS):
        if isinstance(name := getattr(getattr(config, section), option), StoredName):
            authorise(str(name), name.options, name.origin, trust_code=trust_code)
