"""Reading Parquet files, with their decoded size checked before memory is spent on it."""

from typing import IO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from diffperf.errors import InputError
from diffperf.formats import TABLE
from diffperf.measurements.readers import limits
from diffperf.measurements.readers.sheet import Sheet


def _check_metadata(metadata: pq.FileMetaData) -> None:
    groups = [metadata.row_group(index) for index in range(metadata.num_row_groups)]
    rows = max(metadata.num_rows, sum(group.num_rows for group in groups))
    limits.check_shape(rows, metadata.num_columns)
    limits.check_bytes(sum(group.total_byte_size for group in groups))
    limits.check_bytes(rows * sum(max(column.length, 0) for column in metadata.schema))


def _text_bytes(arrow: pa.Table) -> int:
    """What the dictionary-encoded columns will take up: one long text may fill every row."""
    chunks = (chunk for column in arrow.columns for chunk in column.chunks)
    return sum(
        pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
        for chunk in chunks
        if pa.types.is_dictionary(chunk.type)
    )


def read_sheet(stream: IO[bytes]) -> Sheet:
    try:
        metadata = pq.read_metadata(stream)
        _check_metadata(metadata)
        texts = [each.path for each in metadata.schema if each.physical_type == "BYTE_ARRAY"]
        file = pq.ParquetFile(stream, metadata=metadata, read_dictionary=texts)
        arrow = file.read(use_threads=False)
        arrow.validate(full=True)
        limits.check_bytes(_text_bytes(arrow))
        version = (arrow.schema.metadata or {}).get(b"format_version", b"")
        return TABLE.upgrade(Sheet.of(arrow), version.decode(errors="replace"))
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError) as error:
        cause = str(error).partition("\n")[0][:120]
        raise InputError(f"its Parquet data is damaged or cut short ({cause})") from None
