"""What a caller can tell the readers that a file does not say."""

import dataclasses
from pathlib import Path
from typing import Literal

from diffperf.checks import checked, whole_number
from diffperf.measurements.readers import vocabulary


@dataclasses.dataclass(frozen=True)
class Options:
    """The keyword arguments of `read_table`, which describes them."""

    time_unit: str | None = None
    time_column: str | None = None
    decimal: str | None = None
    op: str | None = None
    dtype: str | None = None
    gpus: int | None = None
    need_time: bool = False
    skip_untimed: bool = False
    fastest: bool = False
    folder: Path = Path()
    """The folder of the file that is read. Model configs that its rows name are looked for here."""

    def __post_init__(self) -> None:
        for name in ("time_unit", "time_column", "op"):
            checked(str | None, getattr(self, name), name, "text")
        if self.time_unit is not None and not vocabulary.flop_rate(self.time_unit):
            vocabulary.microseconds(self.time_unit)  # Raises for an unknown unit.
        checked(Literal[".", ",", None], self.decimal, "--decimal", ". or ,")
        if self.gpus is not None:
            object.__setattr__(self, "gpus", whole_number("--gpus", self.gpus, 1, 2**31))
        for name in ("op", "dtype"):
            if (given := getattr(self, name)) is not None:
                spelling = str(getattr(given, "__name__", given))  # A dtype may be a class.
                object.__setattr__(self, name, vocabulary.choice(name, spelling))
