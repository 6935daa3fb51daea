"""How figures are shown alike in the terminal, in notebooks and in reports."""

LEAST_SHOWN_SHARE = 0.005
"""A stall or an engine that takes a smaller share of the time is left out."""


def format_correlation(value: float | None) -> str:
    """A correlation coefficient, or a dash where it is undefined."""
    return "-" if value is None else f"{value:.4f}"
