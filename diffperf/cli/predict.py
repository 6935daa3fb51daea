"""`diffperf predict`: predict the time of each row of a table."""

from pathlib import Path
from typing import Annotated

import typer

from diffperf.cli.common import (
    HardwareOption,
    JsonFlag,
    SetOption,
    note,
    open_hardware,
    print_json,
    print_table,
    require_finite,
)
from diffperf.cli.tables import Reading, open_tables, reads_tables

_SHOWN_ROWS = 50


def _is_detail(column: str) -> bool:
    """Whether it is one of a profile's counters, which are too many for a terminal."""
    from diffperf.kernels.profile import Profile

    return column in Profile.columns.optional or column.startswith("seen_")


@reads_tables
def command(
    table: Annotated[Path, typer.Argument(help="Shapes in any format that `import` reads.")],
    out: Annotated[
        Path | None, typer.Option(help="Write the rows with their predictions: .csv or .parquet.")
    ] = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    as_json: JsonFlag = False,
    measured_on: Annotated[
        str | None,
        typer.Option(
            metavar="NAME|FILE",
            help="The GPU that the rows were timed on. Their times are carried to --hardware.",
        ),
    ] = None,
    *,
    reading: Reading,
) -> None:
    """Predict each row's time, with its 90% interval and its bottleneck."""
    from diffperf.fit.predict import predict
    from diffperf.hardware.files import load_hardware
    from diffperf.measurements.writer import check_table_path, write_table

    if out:
        check_table_path(out)
    gpu = open_hardware(hardware, settings)
    source = None if measured_on is None else load_hardware(measured_on)
    given = open_tables([table], reading, need_time=source is not None)
    prediction = predict(given, gpu, source)
    require_finite(prediction.time, gpu)
    rows = prediction.to_table()
    if outside := int((prediction.outside != "").sum()):
        wider = ", so their intervals are wider" if source is None else ""
        note(
            f"note: {outside:,} of {len(rows):,} rows lie outside what was calibrated{wider}; "
            "the `outside` column says how"
        )
    if settings and source is None and "kernel" in given.families():
        note("note: a profiled kernel's traffic follows the caches' sizes only with --measured-on")
    if out:
        write_table(rows, out)
        note(f"Wrote {len(rows):,} rows to {out}")
    if as_json:
        listed = {} if out else {"predictions": rows.arrow.to_pylist()}
        print_json({"rows": len(rows), "outside": outside, "out": out and str(out), **listed})
    elif not out:
        shown = rows.arrow.slice(0, _SHOWN_ROWS)
        if "kernel" in rows.labels("op"):
            shown = shown.select([name for name in shown.column_names if not _is_detail(name)])
        cells = [
            ["" if cell is None else cell for cell in row.values()] for row in shown.to_pylist()
        ]
        print_table(shown.column_names, cells)
        if len(rows) > _SHOWN_ROWS:
            note(f"These are the first {_SHOWN_ROWS} of {len(rows):,} rows; --out writes them all.")
