"""`diffperf import`: convert measurements to a table."""

from pathlib import Path
from typing import Annotated

import typer

from diffperf.cli.common import JsonFlag, print_json
from diffperf.cli.tables import Reading, describe, open_tables, print_families, reads_tables

_FASTEST = ("gb200", "gb300", "h200")
"""Without `--hardware`, times are checked against whichever of these allows the most rows.
Between them they have the highest tensor rate in each precision."""


@reads_tables
def command(
    files: Annotated[
        list[Path],
        typer.Argument(
            metavar="FILE...",
            readable=False,
            help="nccl-tests output, a PyTorch profiler trace, Nsight Compute's CSV, CUTLASS "
            "profiler, NVBench or Triton output, a serving benchmark's JSON, an aiconfigurator "
            "table, or your own CSV or Parquet table.",
        ),
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE", help="The .csv or .parquet file to write. Without it, only report."
        ),
    ] = None,
    hardware: Annotated[
        str | None,
        typer.Option(metavar="NAME|FILE", help="Check the times against this GPU's limits."),
    ] = None,
    as_json: JsonFlag = False,
    *,
    reading: Reading,
) -> None:
    """Convert measurements to a table with a time_us column."""
    from diffperf.hardware.files import load_hardware
    from diffperf.measurements.physics import check_physics, least_time
    from diffperf.measurements.readers.skipped import counted
    from diffperf.measurements.writer import check_table_path, write_table

    if out:
        check_table_path(out)
    table = open_tables(files, reading, need_time=True)
    gpus = map(load_hardware, [hardware] if hardware else _FASTEST)
    limit = min(gpus, key=lambda gpu: (table.time < least_time(table, gpu)).sum())
    too_fast = check_physics(table, limit, refuse=False, same_gpu=hardware is not None)
    if out:
        write_table(table, out)

    if as_json:
        found = {"too_fast": int(too_fast.sum()), "notes": table.notes}
        print_json(describe(table) | found | {"out": out and str(out)})
    else:
        rows = counted(len(table), "row")
        print_families(table, f"Wrote {rows} to {out}" if out else f"Read {rows}")
