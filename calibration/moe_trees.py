"""What boosted trees reach on H100's mixture-of-experts rows, on the split of the shipped fit.

    pip install scikit-learn
    python -m calibration.moe_trees

Trees on a roofline's residuals show what the rows give without a simulator. Trees on diffperf's
show how much of its error has a pattern. It writes calibration/reports/moe_trees.md.
"""

import itertools

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor

from calibration.accuracy import FAR_SLOWER
from calibration.reporting import markdown, percent, write_report
from diffperf.fit.baseline import fitted_roofline
from diffperf.fit.metrics import HELD_OUT, held_out
from diffperf.fit.predict import predict
from diffperf.hardware.files import load_hardware
from diffperf.measurements import bundled
from diffperf.measurements.table import Table

_SETTINGS = list(itertools.product((15, 63), (0.35, 0.5), (np.log(FAR_SLOWER), np.inf)))
"""The settings tried: a tree's leaves, its quantile, and the largest residual that it trains on."""


def features(table: Table) -> np.ndarray:
    """The trees' inputs, as logarithms: the columns, and what one rank computes and moves."""
    ((_, work),) = table.workloads()
    ((_, columns),) = table.columns()
    least = work.demand()  # type: ignore[attr-defined]
    routed = columns["tokens"] * columns["top_k"]
    derived = (
        columns["intermediate"] / columns["tp"],
        columns["experts"] / columns["ep"],
        routed / columns["ep"],
        routed / columns["experts"],
        least.flops,
        least.memory_bytes,
    )
    return np.log1p(np.stack([*columns.values(), *derived], axis=1))


def boosted(
    inputs: np.ndarray, measured: np.ndarray, base: np.ndarray, table: Table, training: np.ndarray
) -> np.ndarray:
    """`base` plus trees fitted to its residuals, for every row. All times are logarithms.

    A validation split of the `training` rows picks the settings.
    """

    def fitted(rows: np.ndarray, setting: tuple[int, float, float]) -> np.ndarray:
        leaves, quantile, most = setting
        rows = rows & (measured - base < most)
        trees = HistGradientBoostingRegressor(
            loss="quantile", quantile=quantile, max_iter=300, max_leaf_nodes=leaves, random_state=0
        )
        return base + trees.fit(inputs[rows], (measured - base)[rows]).predict(inputs)

    checked = training & (table.group_hash(1) < HELD_OUT)

    def error(setting: tuple[int, float, float]) -> float:
        return np.abs(np.expm1(fitted(training & ~checked, setting) - measured))[checked].mean()

    return fitted(training, min(_SETTINGS, key=error))


def main() -> None:
    table = bundled.load("h100")
    table = table.take(table.families()["moe"])
    test, inputs, measured = held_out(table), features(table), np.log(table.time)
    simulated = np.log(predict(table, "h100").time)
    roofline = np.log(fitted_roofline(load_hardware("h100"), table.take(~test), table))
    predictions = {"Fitted roofline": roofline, "diffperf": simulated}
    for name, base in list(predictions.items()):
        with_base = np.column_stack([inputs, base])
        predictions[f"{name}, and trees on its residuals"] = boosted(
            with_base, measured, base, table, ~test
        )
    slow = (measured - simulated > np.log(FAR_SLOWER))[test]
    lines = []
    for name, predicted in predictions.items():
        error = np.abs(np.expm1(predicted - measured))[test]
        lines.append([name, *(percent(x.mean()) for x in (error, error[slow], error[~slow]))])
    write_report(
        "moe_trees",
        "Boosted trees on the mixture-of-experts rows",
        "calibration.moe_trees",
        f"Mean error on H100's {test.sum():,} held-out rows. The slow ones, {percent(slow.mean())} "
        f"of them, took over {FAR_SLOWER:g} times diffperf's prediction.",
        markdown(["Model", "All rows", "Slow rows", "Other rows"], lines),
    )


if __name__ == "__main__":
    main()
