"""Streaming the events of a Chrome trace, or a benchmark's results, in little memory."""

import io
import json
import re
from collections.abc import Collection, Iterator
from typing import IO, Any

from diffperf.errors import InputError
from diffperf.measurements.readers import limits
from diffperf.measurements.readers.source import peek

_BLOCK = 2**20
_MARGIN = 2**14
"""Kept ahead of the cursor, so that a number is never cut at the end of the buffer."""
_SPACE = re.compile(r"[ \t\r\n]*")
# Kineto does not escape the control characters in names.
_DECODE = json.JSONDecoder(strict=False).raw_decode
_EVENT_END = re.compile(r'\}(?=\s*+,\s*+\{\s*+"(?:ph|name|cat)"|\s*+\]\s*+(?:[,}]|\Z))')

BROKEN = object()
"""Stands for an event that is not JSON. Older releases of PyTorch left quotes unescaped."""


class _Scanner:
    """A cursor in JSON text, of which only a block or one value is held at a time."""

    def __init__(self, stream: IO[bytes]):
        encoding = json.detect_encoding(peek(stream, 4))
        self._source = io.TextIOWrapper(stream, encoding, errors="replace")
        self._text, self._at, self._lines, self._ended = "", 0, 1, False

    def _read(self) -> None:
        more = self._source.read(max(_BLOCK, len(self._text) - self._at))
        self._lines += self._text.count("\n", 0, self._at)
        self._text, self._at, self._ended = self._text[self._at :] + more, 0, not more

    def release(self) -> None:
        """Leave the stream open, at its start."""
        self._source.detach().seek(0)

    def line(self, at: int | None = None) -> int:
        return self._lines + self._text.count("\n", 0, self._at if at is None else at)

    def fail(self, problem: str, at: int | None = None) -> InputError:
        line = self.line(at)
        return InputError(
            f"line {line} is not valid JSON ({problem}); if it was cut short, export it again"
        )

    def next(self) -> str:
        """The next character after white space, which stays unread. Empty at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._ended or len(self._text) - self._at > _MARGIN:
                return self._text[self._at : self._at + 1]
            self._read()

    def accept(self, character: str) -> bool:
        found = self.next() == character
        self._at += found
        return found

    def value(self, *, may_be_broken: bool = False) -> Any:
        self.next()
        while True:
            try:
                value, self._at = _DECODE(self._text, self._at)
            except RecursionError:
                raise InputError("its JSON is nested too deeply to be a trace") from None
            except json.JSONDecodeError as error:
                at_edge = error.pos > len(self._text) - _MARGIN or "Unterminated" in error.msg
                if self._ended or not at_edge:
                    if may_be_broken and (end := _EVENT_END.search(self._text, self._at)):
                        self._at = end.end()
                        return BROKEN
                    raise self.fail(error.msg.lower(), error.pos) from None
                if len(self._text) - self._at > limits.MAX_EVENT_CHARS:
                    raise InputError(
                        f"one JSON value is over the limit of {limits.MAX_EVENT_CHARS >> 20} MiB"
                    ) from None
                self._read()
            except ValueError:
                raise self.fail("a number has too many digits") from None
            else:
                return value

    def until(self, closer: str) -> Iterator[None]:
        """Step through the items of a list or an object. A comma may follow the last."""
        while not self.accept(closer):
            yield
            if not self.accept(",") and self.next() != closer:
                raise self.fail(f"expected a comma or {closer}")

    def members(self) -> Iterator[str]:
        """Step through an open object, stopping before each value."""
        for _ in self.until("}"):
            key = self.value()
            if not isinstance(key, str) or not self.accept(":"):
                raise self.fail("expected a name and a colon")
            yield key


def has_member(stream: IO[bytes], name: str) -> bool:
    """Whether the first object has this key before any events. The stream is then rewound."""
    scanner = _Scanner(stream)
    try:
        scanner.accept("[")
        for key in scanner.members() if scanner.accept("{") else ():
            if key in (name, "traceEvents", "ph"):
                return key == name
            scanner.value()
        return False
    finally:
        scanner.release()


def read_records(stream: IO[bytes], lists: Collection[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    """The line number and the members of each object, in a JSON list or one after another.

    A member that is a list is left out, as it may be huge, unless its key is among `lists`.
    """
    scanner = _Scanner(stream)
    for _ in scanner.until("]") if scanner.accept("[") else iter(scanner.next, ""):
        if not scanner.accept("{"):
            raise scanner.fail("expected an object")
        line, record = scanner.line(), {}
        for key in scanner.members():
            if key in lists or not scanner.accept("["):
                record[key] = scanner.value()
            else:
                for _ in scanner.until("]"):
                    scanner.value()
        yield line, record
    if scanner.next():
        raise scanner.fail("there is more after the list")


def read_events(stream: IO[bytes], metadata: dict[str, Any]) -> Iterator[Any]:
    """Yield each event, and put what stands beside the events in `metadata`."""
    scanner = _Scanner(stream)
    if scanner.accept("["):
        for _ in scanner.until("]"):
            yield scanner.value(may_be_broken=True)
    elif scanner.accept("{"):
        for key in scanner.members():
            if key == "traceEvents" and scanner.accept("["):
                for _ in scanner.until("]"):
                    yield scanner.value(may_be_broken=True)
            else:
                metadata[key] = scanner.value()
    if scanner.next():
        raise InputError(
            "it holds more than one JSON value, so it is not a PyTorch profiler trace; save a "
            "table as CSV or Parquet"
        )
