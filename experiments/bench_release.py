"""How long first calls take, and how fast GEMMs and sweeps run, against release 2f57866.

python -m experiments.bench_release [--cpu-time]
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from calibration.reporting import markdown
from diffperf.report.figures import new_figure
from experiments.common import publish
from experiments.release_cases import DESIGNS, ROWS

RELEASE = "2f57866"
ROOT = Path(__file__).resolve().parent.parent

# Each is one process. The release takes a minute for each model's gradient, so only two follow.
PROCESSES = (
    "value gemm",
    "grad gemm",
    "grad decode prefill experts",
    "value decode prefill windows train experts",
    "jit gemm",
    "jit decode",
    "rows",
    "sweep",
)
CASES = {
    "grad gemm": "First gradient of a GEMM",
    "grad decode": "First gradient of a Llama-3-70B decode step",
    "grad prefill": "Then the gradient of a pipelined Llama-3-8B prefill",
    "grad experts": "Then the gradient of a Mixtral step, with a new kind of kernel",
    "value gemm": "First value of a GEMM",
    "value decode": "First value of the decode step",
    "value prefill": "Then the value of the prefill",
    "value windows": "Then the value of a model with sliding windows",
    "value train": "Then the value of a training step",
    "value experts": "Then the value of the Mixtral step, with a new kind of kernel",
    "jit gemm": "First gradient of a GEMM, under jax.jit",
    "jit decode": "First gradient of the decode step, under jax.jit",
    "value gemm again": "A later value of a GEMM",
    "value decode again": "A later value of the decode step",
    "grad decode again": "A later gradient of the decode step",
    "jit decode again": "A later gradient of the decode step, under jax.jit",
    "rows jitted": f"{ROWS:,} GEMMs: the time alone, under jax.jit",
    "rows eager": f"{ROWS:,} GEMMs: the whole result",
    "rows gradient": f"{ROWS:,} GEMMs: the time and its gradient, under jax.jit",
    "sweep start": "A sweep of the decode step: until its first rows",
    "sweep": f"Then the rest of its {DESIGNS:,} designs, written to a file",
}


def run(package: Path | str, arguments: str, folder: str) -> dict[str, list[float]]:
    """Time one process. It starts outside any checkout, so that it imports from `package`."""
    done = subprocess.run(
        [sys.executable, ROOT / "experiments" / "release_cases.py", *arguments.split()],
        env=os.environ | {"PYTHONPATH": str(package), "JAX_ENABLE_COMPILATION_CACHE": "false"},
        cwd=folder,
        check=True,
        stdout=subprocess.PIPE,
    )
    return json.loads(done.stdout)


def shown(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{seconds * 1e3:.1f} ms"


def main() -> None:
    cpu_time = "--cpu-time" in sys.argv[1:]
    before: dict[str, Any] = {}
    now: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as release, tempfile.TemporaryDirectory() as empty:
        archive = subprocess.check_output(["git", "archive", RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        for arguments in PROCESSES:
            before |= run(release, arguments, empty)
            now |= run(ROOT, arguments, empty)
    times = {text: (before[case][cpu_time], now[case][cpu_time]) for case, text in CASES.items()}

    figure, (panel,) = new_figure(size=(9, 5))
    panel.barh(list(times), [old / new for old, new in times.values()], log=True)
    panel.axvline(1, color="black")
    panel.set(xlabel="the release's time over the present one")
    panel.invert_yaxis()
    rows = [
        (text, shown(old), shown(new), f"{old / new:.2f}") for text, (old, new) in times.items()
    ]
    publish(
        "bench_release",
        f"Speed against release {RELEASE}",
        figure,
        f"{'CPU' if cpu_time else 'Wall-clock'} time on {os.cpu_count()} CPU cores, with the "
        "persistent compilation cache off. Each first call is in a new process, and the rows that "
        'start with "Then" follow it in that process. Gradients are of the time, by every '
        "hardware parameter.",
        markdown(("Case", "Release", "Now", "Times sooner"), rows),
    )


if __name__ == "__main__":
    main()
