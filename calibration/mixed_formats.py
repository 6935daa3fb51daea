"""Score B200's experts with MXFP4 weights and fp8 inputs, to which no value is fitted.

    python -m calibration.mixed_formats

It writes calibration/reports/mixed_formats.md.
"""

import numpy as np
import pyarrow.compute as pc

from calibration.build_data import read
from calibration.reporting import markdown, percent, write_report
from calibration.wheel import open_wheel
from diffperf.fit.metrics import HELD_OUT
from diffperf.fit.validate import score
from diffperf.hardware.files import load_hardware
from diffperf.measurements.table import Table

_STACKS = ("trtllm/1.3.0rc20", "vllm/0.24.0", "sglang/0.5.14")
_FEW_TOKENS = 64


def main() -> None:
    wheel, b200, lines = open_wheel(), load_hardware("b200"), []
    mixed = (pc.field("dtype") == "fp8") & (pc.field("weights_dtype") == "mxfp4")
    for stack in _STACKS:
        table = Table(read(wheel, "b200_sxm", f"moe/{stack}/moe").arrow.filter(mixed))
        held_out = table.group_hash() < HELD_OUT
        scored = score(b200, table.take(held_out), table.take(~held_out))
        ratios = scored.prediction.time / scored.table.time
        few = scored.table.numbers("tokens") < _FEW_TOKENS
        (roofline,) = scored.roofline.values()
        lines.append(
            [
                stack.replace("/", " "),
                len(ratios),
                *map(percent, (scored.overall.mape, roofline.mape)),
                *(f"{np.median(ratios[rows]):.2f}" for rows in (few, ~few)),
            ]
        )
    sizes = f"Under {_FEW_TOKENS} tokens", "More tokens"
    write_report(
        "mixed_formats",
        "Experts with MXFP4 weights and fp8 inputs",
        "calibration.mixed_formats",
        "The held-out groups of NVIDIA's `w4a8_mxfp4_mxfp8` rows on B200. The shipped fit saw no "
        "row of this format, while the roofline is fitted to each stack's other groups. The last "
        "two columns are the median of predicted over measured time. With few tokens the fixed "
        "cost of routing decides it, and that is fitted to CUTLASS's kernels, which these are not.",
        markdown(["Stack", "Rows", "Mean error", "Fitted roofline", *sizes], lines),
    )


if __name__ == "__main__":
    main()
