"""How reading and writing scale with the size of a table, and how fast limits refuse.

python experiments/reader_scaling.py [--large]

The rows are random shapes with made-up times, and measure nothing. `--large` adds a table of
10 million rows and a trace of 2 GB, which takes a few minutes and about 4 GB of memory.
"""

import argparse
import functools
import gzip
import json
import resource
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import diffperf as dp
from diffperf.measurements.readers import limits
from diffperf.measurements.writer import write_table

SMALL, BIG, LARGE = 100_000, 1_000_000, 10_000_000
LARGE_TRACE_BYTES = 2 * 10**9
MEBIBYTE = 2**20


def cpu_seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least CPU time of a few runs, which other work on the machine disturbs least."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def random_table(rows: int) -> pa.Table:
    random = np.random.default_rng(0)
    return pa.table(
        {"op": pa.repeat("gemm", rows), "dtype": pa.repeat("bf16", rows)}
        | {name: random.integers(1, 2**14, rows) for name in "mnk"}
        | {"time_us": random.uniform(5, 5000, rows).round(3)}
    )


def write_trace(path: Path, calls: int) -> int:
    """A gzipped trace of matmuls, each with its launch, kernel and stack frames. Its size."""
    shapes = {"Input Dims": [[512, 4096], [4096, 4096]], "Input type": ["c10::BFloat16"] * 2}
    events: list[dict[str, Any]] = [
        {"cat": "cpu_op", "name": "aten::mm", "dur": 9, "args": shapes},
        {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "args": {"correlation": "@"}},
        {"cat": "kernel", "name": "gemm" * 30, "args": {"correlation": "@", "stream": 7}},
        *[{"cat": "python_function", "name": "module.py(1): forward", "args": {"id": "@"}}] * 12,
    ]
    common = {"ph": "X", "pid": 1, "tid": 1, "ts": "@", "dur": 5}
    call = "".join(json.dumps(common | event, indent=2) + ",\n" for event in events)
    with gzip.open(path, "wt", compresslevel=1) as stream:
        size = stream.write('{"traceEvents": [')
        for number in range(calls):
            size += stream.write(call.replace('"@"', str(10 * number + 1)))
        return size + stream.write("{}]}")


def scaling(folder: Path) -> None:
    seconds: dict[str, list[float]] = {}
    for rows in (SMALL, BIG):
        table = random_table(rows)
        plain, parquet, european = (folder / name for name in ("a.csv", "a.parquet", "b.csv"))
        write_table(table, parquet)
        write = cpu_seconds(functools.partial(write_table, table, plain), 3)
        seconds.setdefault("write CSV", []).append(write)
        european.write_text(plain.read_text().replace(",", ";").replace(".", ","), "utf-16")
        files = {"CSV": plain, "UTF-16 CSV with decimal commas": european, "Parquet": parquet}
        for name, path in files.items():
            assert dp.read_table(path).arrow["time_us"].equals(table["time_us"])
            read = cpu_seconds(functools.partial(dp.read_table, path), 3)
            seconds.setdefault(f"read {name}", []).append(read)
    print(f"| | {SMALL:,} rows | {BIG:,} rows | ratio |\n|---|---|---|---|")
    for name, (small, big) in seconds.items():
        print(f"| {name} | {small:.3f} s | {big:.2f} s | {big / small:.1f} |")


def refusals(folder: Path) -> None:
    header = b"op,dtype,m,n,k,time_us\n"
    sparse, bomb, tall, deep = (folder / name for name in ("sparse", "bomb", "tall", "deep"))
    with sparse.open("wb") as stream:
        stream.truncate(limits.MAX_BYTES + 1)
    spaces = gzip.compress(b" " * MEBIBYTE)
    bomb.write_bytes(gzip.compress(b"[") + spaces * (limits.MAX_BYTES // MEBIBYTE + 1))
    tall.write_bytes(header + b"1\n" * (limits.MAX_ROWS + 2))
    deep.write_bytes(b"[" * 10**7)
    print()
    cases = {"size": sparse, "expansion": bomb, "rows": tall, "nesting": deep}
    for name, path in cases.items():
        start = time.process_time()
        try:
            dp.read_table(path)
        except dp.InputError as error:
            cause = str(error).removeprefix(f"{path}: ")
            print(f"over the limit on {name}: {time.process_time() - start:.2f} s ({cause})")
        else:
            raise SystemExit(f"a file over the limit on {name} was read")


def large(folder: Path) -> None:
    def report(what: str, path: Path, rows: int) -> None:
        start = time.process_time()
        assert len(dp.read_table(path)) == rows
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MEBIBYTE
        print(f"{what}: {time.process_time() - start:.0f} s, peak memory so far {peak:.1f} GiB")

    trace, table = folder / "trace.json.gz", folder / "large.csv"
    calls = 1000 * LARGE_TRACE_BYTES // write_trace(trace, 1000)
    print()
    report(f"a trace of {write_trace(trace, calls) / 1e9:.1f} GB", trace, calls)
    write_table(random_table(LARGE), table)
    report(f"a table of {LARGE:,} rows", table, LARGE)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--large", action="store_true")
    wants_large = parser.parse_args().large
    with tempfile.TemporaryDirectory() as name:
        scaling(Path(name))
        refusals(Path(name))
        if wants_large:
            large(Path(name))
