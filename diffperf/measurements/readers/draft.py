"""A home-made table while it is being read: the sheet, and what has been made of it so far."""

import numpy as np
import pyarrow as pa

from diffperf.errors import InputError
from diffperf.measurements.readers.cells import Cells
from diffperf.measurements.readers.options import Options
from diffperf.measurements.readers.sheet import Sheet, unique_names


class Draft:
    """Each step of `homemade.convert` adds its columns and notes to this."""

    def __init__(self, sheet: Sheet, options: Options):
        self.sheet, self.options = sheet, options
        self.cells = Cells(sheet, options)
        self.notes = list(sheet.notes)
        self.columns: dict[str, pa.Array] = {}
        """The columns that have been read, with canonical names and values."""
        self.origin: dict[str, int] = {}
        """The column of the sheet that each of those replaces, if it replaces one."""

    def every_row(self) -> np.ndarray:
        """A mask that selects all rows."""
        return np.ones(len(self.sheet), bool)

    def keep(self, name: str, index: int | None, values: pa.Array) -> None:
        """Add a column. It replaces the sheet's column `index`, unless another already does."""
        self.columns[name] = values
        if index is not None:
            self.cells.used.add(index)
            if index not in self.origin.values():
                self.origin[name] = index

    def missing_column(self, message: str) -> InputError:
        """An error that goes on to list the columns that the sheet does have."""
        listed = ", ".join(name[:30] for name in self.sheet.names[:20])
        return InputError(f"{message}. The columns are {listed}")

    def assemble(self, dropped: set[int]) -> pa.Table:
        """The sheet's columns in their order, less the `dropped` ones, with ours in their places.

        Of the columns that replace none, `op` and `dtype` come first and the others last.
        """
        kept = [
            index
            for index, meaning in enumerate(self.cells.meanings)
            if index not in dropped and meaning.name != "format_version"
        ]
        names = {index: name for name, index in self.origin.items()}
        extras = [index for index in kept if index not in names]
        unique = unique_names([*self.columns, *(self.sheet.names[index] for index in extras)])
        names |= dict(zip(extras, unique[len(self.columns) :], strict=True))
        added = self.columns.keys() - self.origin.keys()
        leading = {name: self.columns[name] for name in ("op", "dtype") if name in added}
        from_sheet = {names[index]: self.sheet.columns[index] for index in kept}
        return pa.table(leading | from_sheet | self.columns)
