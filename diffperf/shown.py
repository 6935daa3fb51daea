"""The base class of results that a notebook shows as tables."""


class Shown:
    """Gives a result its notebook display. `report/notebook.py`, which defines the tables of each
    subclass, is imported only when one is first shown."""

    def _repr_html_(self) -> str | None:
        from diffperf.report.notebook import as_html

        return as_html(self)
