"""Opening a file within the limits, whatever its compression and encoding."""

import contextlib
import gzip
import io
import os
import stat
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from diffperf.documents import decode
from diffperf.errors import InputError
from diffperf.files import PathLike, expand, note_input
from diffperf.measurements.readers import limits

_BLOCK = limits.MAX_LINE_BYTES
_GZIP = b"\x1f\x8b"
_DEFLATE_RATIO = 1032
"""The most that gzip can expand."""


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    size = 0
    while block := stream.read(_BLOCK):
        size += len(block)
        limits.check_bytes(size)
        yield block


@contextlib.contextmanager
def _seekable(path: Path) -> Iterator[IO[bytes]]:
    with path.open("rb") as stream:
        mode = os.fstat(stream.fileno()).st_mode
        if stat.S_ISREG(mode):
            yield stream
        elif stat.S_ISFIFO(mode):
            with tempfile.TemporaryFile() as copy:
                copy.writelines(_blocks(stream))
                yield copy
        else:
            raise InputError("it is a device; name a file")


@contextlib.contextmanager
def open_source(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file's content, decompressed and seekable. Errors inside gain the file's name."""
    try:
        note_input(path)
        with _seekable(expand(path)) as stream:
            size = stream.seek(0, io.SEEK_END)
            limits.check_bytes(size)
            stream.seek(0)
            if peek(stream, len(_GZIP)) != _GZIP:
                yield stream
                return
            with gzip.open(stream) as unzipped:
                content = cast(IO[bytes], unzipped)
                if size * _DEFLATE_RATIO > limits.SMALL_BYTES:
                    for _ in _blocks(content):  # Measured first, in constant memory.
                        limits.check_expansion(content.tell(), stream.tell())
                    content.seek(0)
                yield content
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (gzip.BadGzipFile, zlib.error, EOFError):
        raise InputError(f"{path}: its gzip data is damaged or cut short; copy it again") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise InputError(f"{path}: it does not fit in memory; split it") from None


def peek(stream: IO[bytes], size: int) -> bytes:
    """The start of a stream, which is then rewound."""
    head = stream.read(size)
    stream.seek(0)
    return head


def read_text(stream: IO[bytes]) -> bytes:
    """The content as UTF-8 with Unix line ends."""
    blocks, lines = [], 0
    for block in _blocks(stream):
        breaks = block.count(b"\n") or block.count(b"\r")
        if len(block) == _BLOCK and not breaks:
            raise InputError(f"a line is over the limit of {_BLOCK >> 20} MiB; is it a table?")
        lines += breaks
        limits.check_shape(lines - 1)
        blocks.append(block)
    data = decode(b"".join(blocks)).replace("\0", "").replace("\ufeff", "").encode()
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
