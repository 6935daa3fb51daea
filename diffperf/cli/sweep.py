"""`diffperf sweep`: simulate a study's grid or sample, on every device and host."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from diffperf.cli.cache import use_compilation_cache
from diffperf.cli.common import JsonFlag, SetOption, note, print_json, print_table, progress_bar
from diffperf.cli.studies import ReportOption, StudyArgument, StudyHardwareOption, open_study
from diffperf.errors import InputError
from diffperf.files import check_outputs

_LAST_PORT = 65535


def command(
    study_file: StudyArgument,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.parquet", help="Where to write.  [default: ./STUDY.parquet]"),
    ] = None,
    report: ReportOption = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Discard the rows of an earlier run.")
    ] = False,
    hardware: StudyHardwareOption = None,
    settings: SetOption = None,
    cpu_devices: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Split the CPU into this many devices.")
    ] = None,
    coordinator: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="To run on several hosts: where process 0 listens."),
    ] = None,
    processes: Annotated[
        int | None, typer.Option(min=1, help="The processes on all hosts.")
    ] = None,
    process_id: Annotated[
        int | None, typer.Option(min=0, help="This process's number, from 0.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Simulate a grid or sample of designs into a Parquet file. Run it again to resume."""
    import jax

    out = out or Path(f"{study_file.stem}.parquet")
    if not process_id:  # Only process 0 writes the outputs.
        check_outputs(out, report)
    if cpu_devices:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    joining = (coordinator, processes, process_id) != (None, None, None)
    if joining:
        _join(coordinator, processes, process_id)

    from diffperf.design.summary import summarise
    from diffperf.report.design import row_table

    use_compilation_cache()
    study = open_study(study_file, hardware, settings)
    quiet = _stdout_to_stderr() if joining else contextlib.nullcontext()
    with quiet, progress_bar("Sweeping") as progress:
        done = study.sweep(out, restart=restart, progress=progress)
    counts = {"rows": done.rows, "resumed": done.resumed, "devices": jax.device_count()}
    if jax.process_index():
        if as_json:
            print_json({"study": study.name, **counts})
        return
    summary = summarise(done)
    if report:
        from diffperf.report.explorer.sweep import sweep_page

        sweep_page(done, study).write(report)
        note(f"Wrote {report}")
    if as_json:
        found = {"feasible": summary.feasible, "fastest": summary.fastest.to_pylist()}
        print_json({"study": study.name, **counts, "out": str(out), **found})
        return
    resumed = f" ({done.resumed:,} from an earlier run)" if done.resumed else ""
    title = (
        f"{done.rows:,} rows in {out}{resumed}; {summary.feasible:,} fit the reticle, the dies' "
        "edge and memory. The fastest of those:"
    )
    print_table(*row_table(summary.fastest, done.axes), title)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Gloo, which connects CPU hosts, prints to file descriptor 1, and would spoil `--json`."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _join(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Connect this process to the others of a sweep on several hosts."""
    import jax

    if coordinator is None or processes is None or process_id is None:
        raise InputError("several hosts need all of --coordinator, --processes and --process-id")
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port[:9]) <= _LAST_PORT):
        raise InputError(f"--coordinator takes HOST:PORT, as in node0:7777, not {coordinator!r}")
    if process_id >= processes:
        raise InputError(f"--process-id counts from 0, so it must be below {processes}")
    # JAX would listen on every interface. It need not when all processes are on this host.
    local = host in ("localhost", "127.0.0.1", "[::1]")
    jax.distributed.initialize(
        coordinator, processes, process_id, coordinator_bind_address=coordinator if local else None
    )
