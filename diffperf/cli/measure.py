"""`diffperf measure`: time kernels on the local device."""

from pathlib import Path
from typing import Annotated

import typer

from diffperf.cli.common import JsonFlag, note, print_json, progress_bar
from diffperf.cli.tables import describe, print_families
from diffperf.files import locked, resuming

_INTERRUPTED = 130
"""The exit status that shells give to a command which Ctrl-C ended."""


def command(
    out: Annotated[
        Path, typer.Option(metavar="TABLE", help="The .csv or .parquet file to write.")
    ] = Path("measured.csv"),
    rows: Annotated[
        int | None, typer.Option(help="How many shapes to time: 240, or 36 on a CPU.")
    ] = None,
    op: Annotated[
        list[str] | None,
        typer.Option(help="Time only gemm, attention or elementwise. Repeatable."),
    ] = None,
    dtype: Annotated[
        str, typer.Option(help="The GEMMs' precision: bf16, fp16, tf32, fp32 or fp8.")
    ] = "bf16",
    device: Annotated[int, typer.Option(help="Which of the local JAX devices to use.")] = 0,
    seconds: Annotated[
        float | None, typer.Option(help="Stop after this long, with the rows so far.")
    ] = None,
    seed: Annotated[int, typer.Option(help="Seed of the random shapes and data.")] = 0,
    resume: Annotated[
        bool, typer.Option("--resume", help="Keep the rows in --out and time only the others.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Time GEMM, attention and elementwise kernels on the local JAX device."""
    from diffperf.measurements.measure import measure
    from diffperf.measurements.shapes import MEASURED_OPS

    with locked(out, "measure"), progress_bar("Measuring") as progress, resuming():
        measured = measure(
            out,
            rows=rows,
            ops=op or MEASURED_OPS,
            dtype=dtype,
            device=device,
            seed=seed,
            seconds=seconds,
            resume=resume,
            progress=progress,
        )
    table = measured.table
    if table.labels("gpu") == ["cpu"]:
        note("note: JAX sees no GPU, so these are small shapes on the CPU")
    if as_json:
        status = {"failed": measured.failed, "interrupted": measured.interrupted}
        print_json(describe(table) | status | {"out": str(out)})
    else:
        print_families(table, f"Wrote {len(table):,} rows to {out}")
    if measured.interrupted:
        note("interrupted; run the same command with --resume to go on")
        raise typer.Exit(_INTERRUPTED)
