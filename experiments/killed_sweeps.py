"""Start several sweeps at once into one file, kill them at random, rerun, and count the rows.

Each try must end with the rows of an undisturbed sweep, each exactly once, and no sweep may
report success before that is so.
"""

import argparse
import collections
import contextlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from diffperf.files import write_text
from experiments.common import RESULTS

ROWS, ROUNDS = 8000, 2
STUDY = f"""
[workload]
op = "elementwise"
bytes_read = "1 MiB"
bytes_written = "1 MiB"
[sweep]
method = "random"
samples = {ROWS}
chunk = 8
[sweep.axes]
sm.count = [64, 192]
"""
# Parts are cut far more often than in normal use, so that kills also land while one is written.
SWEEP = (
    "from diffperf.design import store; store._PART_SECONDS = 0.02; "
    "from diffperf.cli.main import main; main()"
)
ENDS = {-1: "Killed", 1: "Refused", 0: "Finished"}
"""By the sign of the exit status."""
REPORT = f"""# Sweeps that run at once and are killed

Written by `python -m experiments.killed_sweeps`.

A try starts several sweeps of {ROWS:,} rows into one file and kills them at random, {ROUNDS} times
over, and then runs the sweep once more. All {{tries}} tries end with a file equal to that of an
undisturbed sweep.

{{table}}
"""

Sweep = subprocess.Popen[str]


def start(study: Path, out: Path) -> Sweep:
    command = [sys.executable, "-c", SWEEP, "sweep", str(study), "--out", str(out), "--json"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def rows_saved(out: Path) -> int:
    """The first row of the last part that waits beside the output."""
    parts = out.with_name(f"{out.name}.parts").glob("[0-9]*.parquet")
    with contextlib.suppress(FileNotFoundError):  # A sweep that finishes removes them.
        return max((int(part.stem) for part in parts), default=0)
    return 0


def one_round(study: Path, out: Path, writers: int, draw: random.Random) -> list[Sweep]:
    """Start the sweeps a moment apart, and kill each when a random number of rows is saved.

    Going by rows and not by seconds makes the kills land in the work on a machine of any speed.
    """
    first, doomed = rows_saved(out), {}
    for _ in range(writers):
        doomed[start(study, out)] = draw.uniform(first, ROWS)
        time.sleep(draw.uniform(0, 0.3))
    while running := [sweep for sweep in doomed if sweep.poll() is None]:
        saved = rows_saved(out)
        for sweep in running:
            if saved > doomed[sweep]:
                sweep.kill()
        time.sleep(0.002)
    return list(doomed)


def one_try(study: Path, expected: pa.Table, writers: int, seed: int) -> list[Any]:
    """A line of the report. It raises if a row is lost or repeated."""
    out, draw = study.with_name(f"{seed}.parquet"), random.Random(seed)
    ends: collections.Counter[str] = collections.Counter()
    for _ in range(ROUNDS):
        for sweep in one_round(study, out, writers, draw):
            error = sweep.communicate()[1]
            if sweep.returncode == 0:
                assert pq.read_table(out).equals(expected)
            elif sweep.returncode > 0:
                assert "another sweep is writing" in error, error
            ends[ENDS[np.sign(sweep.returncode)]] += 1
    rerun = start(study, out)
    answer, error = rerun.communicate()
    assert rerun.returncode == 0, error
    rows = pq.read_table(out)
    assert rows.equals(expected)
    counts = (ends[end] for end in ENDS.values())
    return [seed, writers, *counts, json.loads(answer)["resumed"], len(rows["row"].unique())]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=20, help="for each number of sweeps")
    tries = parser.parse_args().tries
    header = ["Seed", "At once", *ENDS.values(), "Rows that the rerun found", "Rows at the end"]
    lines = [header, ["---"] * len(header)]
    with tempfile.TemporaryDirectory() as folder:
        study, reference = Path(folder, "study.toml"), Path(folder, "reference.parquet")
        study.write_text(STUDY)
        start(study, reference).communicate()
        expected = pq.read_table(reference)
        assert expected["row"].to_pylist() == list(range(ROWS))
        for seed in range(2 * tries):
            lines.append(one_try(study, expected, 2 if seed < tries else 4, seed))
            print(*lines[-1], flush=True)
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    write_text(RESULTS / "killed_sweeps.md", REPORT.format(tries=2 * tries, table=table))


if __name__ == "__main__":
    main()
