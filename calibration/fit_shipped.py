"""Fit the catalogue's GPUs to the bundled measurements, from the priors.

    python -m calibration.fit_shipped --tilings TABLE [GPU ...]

It writes diffperf/hardware/fits/GPU.json. Beside the default rows, which `diffperf calibrate`
uses, it trains on the off-grid rows, on B200's power readings, and on Triton GEMMs with stated
tilings. The parameters that only the `layers` rows depend on are fitted after that, with the
others fixed; `--only layers` keeps the present fit and redoes that step. `--only template` does the
same for the parameters that only the Triton GEMMs depend on. No held-out group is seen.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from calibration import sources
from diffperf.files import write_text
from diffperf.fit.calibrate import BUNDLED_IMPORTANCE, Calibration, conclude
from diffperf.fit.loop import Problem
from diffperf.fit.metrics import held_out
from diffperf.fit.targets import Target, moving, targets_of
from diffperf.formats import HARDWARE
from diffperf.hardware.files import FITS, load_hardware, shortest_float
from diffperf.hardware.model import PARAMETERS, Hardware
from diffperf.measurements import bundled
from diffperf.measurements.table import Table

FITTED_GPUS = ("h100", "h200", "b200", "a100")
"""Bases first: a GPU keeps its base's value of any parameter that its own rows do not move."""
STEPS = 1000
SEED = 0

_LAYER_GROUPS = ("latent", "scan", "quantised", "quantised_experts", "dispatch")
_PARTIAL_STEPS = 300
"""Adam steps of a fit that moves only the layers' or the template's parameters."""

# The weights of the other rows in the loss, on the scale of `BUNDLED_IMPORTANCE`.
_OFF_GRID_IMPORTANCE = {"gemm_bf16": 0.3, "attention_prefill": 0.3}
_TILINGS_IMPORTANCE = 1.0
_POWER_IMPORTANCE = 0.7
_SUSTAINED_IMPORTANCE = 0.3

_POWER_REPEATS = 3000
_POWER_WINDOW = 1.0  # Seconds.


def power_is_settled(table: Table) -> np.ndarray:
    """Rows whose run filled the power sensor's averaging window.

    The sensor reports the mean over the last second, and the collector repeats a kernel 3,000
    times at most. A shorter run reads mostly what the GPU did before it.
    """
    return table.time * _POWER_REPEATS >= _POWER_WINDOW


def training_rows(gpu: str, part: str = "default") -> Table:
    table = bundled.load(gpu, part)
    return table.take(~held_out(table)) if len(table) else table


def _side_targets(gpu: str, hardware: Hardware, tilings: Path) -> list[Target]:
    """What a GPU is fitted to beside its default rows: off-grid rows, tilings and power."""
    off_grid = training_rows(gpu, "off_grid")
    targets = list(targets_of(off_grid, hardware, _OFF_GRID_IMPORTANCE).values())
    if gpu in sources.TILED_GPUS:
        stated = sources.tilings(tilings, gpu)
        targets.append(Target.of(stated.take(~held_out(stated)), hardware, _TILINGS_IMPORTANCE))
    if len(power := training_rows(gpu, "power")):
        power = power.take(power_is_settled(power))
        targets.append(Target.of(power, hardware, _POWER_IMPORTANCE, is_power=True))
        # The same runs' times say how far the clock fell. Their older stack counts for little.
        targets.append(Target.of(power, hardware, _SUSTAINED_IMPORTANCE))
    return targets


def fit(gpu: str, tilings: Path) -> Calibration:
    hardware = load_hardware(gpu, fitted=False)
    table = bundled.load(gpu)
    mask = held_out(table)
    targets = targets_of(table.take(~mask), hardware, BUNDLED_IMPORTANCE)
    every = [*targets.values(), *_side_targets(gpu, hardware, tilings)]
    problem = Problem(every, hardware, moving(every))
    values = problem.solve(STEPS, SEED)
    return conclude(problem, values, targets, table.take(~mask), table.take(mask), SEED)


def fit_layers(hardware: Hardware) -> Calibration:
    """Fit the parameters of `_LAYER_GROUPS` from their priors, to the `layers` rows.

    Those rows come from several stacks, so they may not move what all kernels share.
    """
    table = bundled.load(hardware.name, "layers")
    mask = held_out(table)
    free = moving(list(targets_of(table.take(~mask), hardware).values()))
    free = tuple(path for path in free if path.partition(".")[0] in _LAYER_GROUPS)
    hardware = hardware.replace({path: PARAMETERS[path].prior or 0 for path in free})
    targets = targets_of(table.take(~mask), hardware)
    problem = Problem(list(targets.values()), hardware, free)
    values = problem.solve(_PARTIAL_STEPS, SEED)
    return conclude(problem, values, targets, table.take(~mask), table.take(mask), SEED)


def fit_template(hardware: Hardware, tilings: Path) -> Calibration:
    """Fit the `template` parameters to the Triton GEMMs, with the others fixed."""
    stated = sources.tilings(tilings, hardware.name)
    training = stated.take(~held_out(stated))
    targets = [Target.of(training, hardware, _TILINGS_IMPORTANCE)]
    free = tuple(path for path in moving(targets) if path.startswith("template."))
    problem = Problem(targets, hardware, free)
    values = problem.solve(_PARTIAL_STEPS, SEED)
    return conclude(problem, values, {}, training, training.take(np.zeros(0, int)), SEED)


def _save(gpu: str, calibration: Calibration) -> None:
    hardware = calibration.hardware
    record = hardware.origin.model_dump(exclude_none=True)["fit"]
    document: dict = {"format_version": HARDWARE.version}
    for path in PARAMETERS:
        if path in record["parameters"]:
            group, _, leaf = path.partition(".")
            document.setdefault(group, {})[leaf] = shortest_float(hardware.get(path))
    write_text(FITS / f"{gpu}.json", json.dumps(document | {"fit": record}, indent=1) + "\n")
    held = calibration.held_out.by_family if calibration.held_out else {}
    print(gpu, *(f"{family} {figures.mape:.2%}" for family, figures in held.items()), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", nargs="*", metavar="GPU", default=FITTED_GPUS)
    sources.add_tilings(parser)
    parser.add_argument("--only", choices=("layers", "template"), help="keep the other parameters")
    arguments = parser.parse_args()
    for gpu in arguments.gpus:
        if arguments.only == "template":
            _save(gpu, fit_template(load_hardware(gpu), arguments.tilings))
            continue
        if arguments.only == "layers":
            hardware = load_hardware(gpu)
        else:
            _save(gpu, first := fit(gpu, arguments.tilings))
            hardware = first.hardware
        _save(gpu, fit_layers(hardware))


if __name__ == "__main__":
    main()
