"""The base of every typed result, and the reading and writing of its JSON."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, SerializerFunctionWrapHandler, model_serializer

from ..errors import check_format

MAX_BYTES = 2**28


class Record(BaseModel, Mapping[str, Any]):
    """A typed result, which can also be read as its JSON is: `stage.name` is `stage["name"]`.

    An optional field, which is one whose default is None, is left out of the JSON while it is None.
    """

    model_config = ConfigDict(
        frozen=True,
        populate_by_name=True,
        ser_json_inf_nan="constants",
        defer_build=True,  # Keeps the import quick.
    )

    def to_dict(self) -> dict[str, Any]:
        """The JSON as plain values."""
        return self.model_dump(mode="json", by_alias=True)

    def __getitem__(self, key: str) -> Any:
        return getattr(self, self._attributes_by_key()[key])

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self._attributes_by_key())

    def __len__(self) -> int:
        return len(self._attributes_by_key())

    def _attributes_by_key(self) -> dict[str, str]:
        """For each key of the JSON, the attribute that holds its value."""
        attributes = {}
        for name, field in type(self).model_fields.items():
            if not self._is_left_out(name):
                attributes[field.serialization_alias or name] = name
        for name in [*type(self).model_computed_fields, *(self.model_extra or ())]:
            if not self._is_left_out(name):
                attributes[name] = name
        return attributes

    def _is_left_out(self, name: str) -> bool:
        field = type(self).model_fields.get(name)
        is_optional = field is not None and field.default is None
        return is_optional and getattr(self, name) is None

    @model_serializer(mode="wrap")
    def _serialize(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        fields = serialize(self)
        for name, field in type(self).model_fields.items():
            if self._is_left_out(name):
                fields.pop(field.serialization_alias or name, None)
        for name in filter(self._is_left_out, type(self).model_computed_fields):
            fields.pop(name, None)
        return fields


def read_json(path: Path, newest_version: int) -> dict[str, Any]:
    """Read a stored result, unless a later release wrote it. Call this inside `errors.reading`."""
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is past the limit of {MAX_BYTES >> 20} MiB")
    stored = json.loads(path.read_bytes())
    check_format(path, stored["format_version"], newest_version)
    return stored
