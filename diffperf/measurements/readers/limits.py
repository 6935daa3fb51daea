"""The largest inputs that are read. Each lies above real use and is checked before parsing."""

from diffperf.errors import InputError

MAX_BYTES = 4 * 2**30
"""The size of any file, after decompression."""
MAX_EXPANSION = 500
"""How many times a gzipped file may expand. Real traces expand about 15 times."""
SMALL_BYTES = 2**27
"""Content up to this size is read however much it expanded."""
MAX_ROWS = 20_000_000
MAX_COLUMNS = 1_000
MAX_CELLS = 500_000_000
MAX_LINE_BYTES = 2**20
"""The length of one line of a table or a log."""
MAX_EVENT_CHARS = 2**25
"""The length of one event in a trace, or of one value beside the events."""


def check_bytes(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"it is over the limit of {MAX_BYTES >> 30} GiB; split it, or record less")


def check_expansion(size: int, compressed: int) -> None:
    if size > max(SMALL_BYTES, MAX_EXPANSION * compressed):
        raise InputError(
            f"it expands more than the limit of {MAX_EXPANSION} times; if it really holds "
            "measurements, unzip it first"
        )


def check_shape(rows: int, columns: int = 1) -> None:
    for count, limit, what in (
        (rows, MAX_ROWS, "rows"),
        (columns, MAX_COLUMNS, "columns"),
        (rows * columns, MAX_CELLS, "cells"),
    ):
        if count > limit:
            raise InputError(f"it is over the limit of {limit:,} {what}; split it, or keep fewer")
