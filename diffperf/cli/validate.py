"""`diffperf validate`: score the simulator against measurements."""

from diffperf.cli.accuracy import (
    PlotOption,
    ReportOption,
    TablesArgument,
    check_plot_and_outputs,
    print_accuracy,
)
from diffperf.cli.common import HardwareOption, JsonFlag, SetOption, open_hardware, print_json
from diffperf.cli.tables import PoolFlag, Reading, open_tables, reads_tables


@reads_tables
def command(
    tables: TablesArgument = None,
    hardware: HardwareOption = "h100",
    settings: SetOption = None,
    plot: PlotOption = None,
    report: ReportOption = None,
    pool: PoolFlag = False,
    as_json: JsonFlag = False,
    *,
    reading: Reading,
) -> None:
    """Compare predictions with measurements, without fitting."""
    from diffperf.fit.validate import validate

    check_plot_and_outputs(plot, report)
    gpu = open_hardware(hardware, settings)
    table = open_tables(tables, reading, need_time=True) if tables else None
    validation = validate(table, gpu, pool=pool)
    if plot or report:
        from diffperf.report.calibration import write_validation_report
        from diffperf.report.correlation import plot_correlation

        if plot:
            plot_correlation(validation, plot)
        if report:
            write_validation_report(validation, gpu, report)
    if as_json:
        print_json(validation.to_dict())
    else:
        print_accuracy(
            validation, f"Accuracy of {gpu.name} on {'all rows' if tables else 'held-out groups'}"
        )
