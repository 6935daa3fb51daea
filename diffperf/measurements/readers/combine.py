"""Joining tables that were read separately, whose extra columns may not agree."""

from collections.abc import Sequence

import pyarrow as pa

from diffperf.measurements.readers import vocabulary
from diffperf.measurements.table import CHOICES, Table
from diffperf.measurements.writer import as_text


def combine(tables: Sequence[Table]) -> Table:
    """The tables one after another. An extra column whose type differs among them becomes text."""
    if len(tables) == 1:
        return tables[0]
    tables = [_set_aside_foreign(table) for table in tables]
    for name in {name for table in tables for name in table.arrow.column_names}:
        if not _types_agree(tables, name):
            tables = [_with_text_column(table, name) for table in tables]
    return Table.concat(tables)


def _set_aside_foreign(table: Table) -> Table:
    """Rename a column such as `backend` that has one of our names but holds something else.

    No row of its own table reads it, but the rows of another table might.
    """
    names = [
        f"{name} (not read)" if _is_foreign(table, name) else name
        for name in table.arrow.column_names
    ]
    return Table(table.arrow.rename_columns(names), table.notes)


def _is_foreign(table: Table, name: str) -> bool:
    if name in CHOICES:
        return not set(table.labels(name)) <= set(CHOICES[name])
    if name in vocabulary.COLUMNS and name != "model":
        kind = table.arrow[name].type
        return not pa.types.is_primitive(kind) or pa.types.is_temporal(kind)
    return False


def _types_agree(tables: Sequence[Table], name: str) -> bool:
    having_it = [table.arrow for table in tables if name in table.arrow.column_names]
    schemas = [arrow.select([name]).schema for arrow in having_it]
    try:
        pa.unify_schemas(schemas, promote_options="permissive")
    except pa.ArrowException:
        return False
    return True


def _with_text_column(table: Table, name: str) -> Table:
    arrow = table.arrow
    if name in arrow.column_names:
        arrow = arrow.set_column(arrow.column_names.index(name), name, as_text(arrow[name]))
    return Table(arrow, table.notes)
