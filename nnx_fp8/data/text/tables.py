"""Recovers the objects that were written to a row of Parquet, before Arrow gave them one schema.

A column of structs gives each object the keys of all the others, as nulls, and a chat template
would write those out. `corpus.py` yields each row as a `TableRow`, and `chat/rows.py` cleans it.
"""

import json
from typing import Any

from nnx_fp8.data.messages import DataError


class TableRow(dict[str, Any]):
    """A row of Parquet, as a dict of the values that Arrow gives, which also knows its schema."""

    def __init__(self, values: dict[str, Any], schema: Any):
        super().__init__(values)
        self._schema = schema
        self._around_nulls: set[str] = set()

    def as_written(self) -> dict[str, Any]:
        """Returns the row with Arrow's JSON type parsed, and the null fields of structs dropped."""
        return self._struct(self, self._schema, ())

    def dropped_nulls_in(self, *fields: str) -> bool:
        """Whether `as_written` dropped a null at any depth under one of these fields."""
        return not self._around_nulls.isdisjoint(fields)

    def _struct(self, values: dict[str, Any], fields: Any, path: tuple[str, ...]) -> dict[str, Any]:
        present = [field for field in fields if values[field.name] is not None]
        if len(present) < len(values):
            self._around_nulls.update(path)
        return {f.name: self._value(values[f.name], f.type, (*path, f.name)) for f in present}

    def _value(self, value: Any, kind: Any, path: tuple[str, ...]) -> Any:
        if isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json":
            try:
                return json.loads(value, strict=False)
            except (ValueError, RecursionError) as error:
                raise DataError(f"'{path[-1]}' has the type JSON, but is none: {error}") from None
        kind = getattr(kind, "storage_type", kind)
        if isinstance(value, dict):
            return self._struct(value, kind, path)
        if not isinstance(value, list):
            return value
        if hasattr(kind, "item_type"):  # A map comes as pairs.
            return {key: self._value(item, kind.item_type, path) for key, item in value}
        return [self._value(item, kind.value_type, path) for item in value]
