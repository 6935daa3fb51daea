"""The chip that serves the most tokens a dollar, within limits on latency and power.

    python -m experiments.serving_chip

It is found by gradient, with the number of clients free beside the hardware. Then each parameter
in turn goes back to H100's value, to show what it is worth. Dollars are the cost to make the GPU.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

import diffperf as dp
from calibration.reporting import markdown
from diffperf.design.coupling import consequences
from diffperf.design.metrics import format_metric, format_value
from diffperf.report.design import plot_areas
from diffperf.report.figures import new_figure
from experiments.common import out_path, publish

TRAFFIC: dict[str, Any] = {
    "input_tokens": 2000,
    "output_tokens": 250,
    "length_spread": 0.2,
    "requests": 400,
}
LIMITS = {"time": 0.025, "ttft": 0.5, "power": 700}
PARAMETERS = {
    "sm.count": (48, 224),
    "sm.tensor_rate": (2048, 16384),
    "sm.clock": ("1.2 GHz", "2.4 GHz"),
    "l2.capacity": ("16 MiB", "200 MiB"),
    "dram.stacks": (2, 8),
}
CLIENTS = 8, 200, 2


def server(clients: Any) -> Any:
    return dp.serve("llama-3.1-8b", concurrency=clients, dtype="fp8", kv_dtype="fp8", **TRAFFIC)


def figures(h100: dp.Hardware, values: Mapping[str, float]) -> dict[str, float]:
    """Of a design at its best number of clients within the limits."""
    design, clients = h100.replace(consequences(h100, values)), np.arange(*CLIENTS)
    result = dp.simulate(design, server(clients))
    within = (result.tpot <= LIMITS["time"]) & (result.ttft <= LIMITS["ttft"]) & result.fits
    best = np.argmax(result.tokens_per_second * within)
    rate, dollars = float(result.tokens_per_second[best]), float(dp.cost(design).total)
    return {
        "Clients": clients[best],
        "Time per token (ms)": 1e3 * float(result.tpot[best]),
        "Time to first token (ms)": 1e3 * float(result.ttft[best]),
        "Power (W)": float(result.power[best]),
        "Tokens a second": rate,
        "Dollars to make": dollars,
        "Tokens a second for a dollar": rate / dollars,
    }


def main() -> None:
    h100 = dp.load_hardware("h100")
    free = PARAMETERS | {"clients": CLIENTS}
    effort: dict[str, Any] = {"restarts": 2, "steps": 40, "rounds": 6}
    best = dp.optimize(h100, server, free, objective="token_cost", limits=LIMITS, **effort)
    dp.save_hardware(best.hardware, out_path("best_for_serving.toml"))

    chosen = {path: best.values[path] for path in PARAMETERS}
    before, after = figures(h100, {}), figures(h100, chosen)
    worth = "Tokens a second for a dollar"
    rows = []
    for path, value in chosen.items():
        usual = float(h100.get(path))
        change = figures(h100, chosen | {path: usual})[worth] / after[worth] - 1
        rows.append([path, format_value(path, usual), format_value(path, value), f"{change:+.1%}"])
    areas = (format_metric("area", x["area"]) for x in (best.baseline, best.metrics))
    rows.append(["Area", *areas, ""])
    rows += [[name, f"{before[name]:,.4g}", f"{after[name]:,.4g}", ""] for name in before]

    figure, (panel,) = new_figure(1, 1, (8.5, 3))
    plot_areas({"h100": h100, "for serving": best.hardware}, panel)
    publish(
        "serving_chip",
        "The most tokens a dollar for Llama-3.1-8B in fp8",
        figure,
        "One GPU with vLLM, prompts of 2,000 tokens and answers of 250, within 25 ms a token, "
        "500 ms to the first and 700 W. The last column is the change in tokens for a dollar when "
        "that parameter alone goes back to H100's.",
        markdown(["", "H100", "Best", "With H100's"], rows),
        *best.warnings,
    )


if __name__ == "__main__":
    main()
