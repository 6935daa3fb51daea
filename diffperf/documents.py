"""Reading text, TOML and JSON as people save them."""

import json
import math
import re
import tomllib
from pathlib import Path
from typing import Any

from diffperf.errors import InputError
from diffperf.files import PathLike, expand, note_input

MAX_DOCUMENT_BYTES = 16 * 2**20
"""The largest hardware file, study or model config that is read."""
_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252", "latin_1", "utf_16_le", "utf_16_be"]
_STRING_OR_COMMENT = "|".join(
    (
        r'"""(?s:\\.|[^\\])*?(?:"{3,5}|\Z)',
        r'"(?:\\.|[^"\\\n])*+"?',
        r"'''(?s:.)*?(?:'{3,5}|\Z)",
        r"'[^'\n]*'?",
        r"#.*",
    )
)
"""TOML's four kinds of string, closed or not, and its comments."""
_NUMBER_WITH_PLUS = r"(?<=[=\[,\s])\+\d[\w.+-]*"


def decode(data: bytes) -> str:
    """Text from UTF-8, UTF-16 or UTF-32, with or without a BOM, or from a Western code page."""
    from charset_normalizer import from_bytes

    def oddness(match: Any) -> tuple[int, int]:
        """How many characters are not ASCII, and then how late the encoding is in our list."""
        start = data[:4096].decode(match.encoding, "ignore")
        return len(re.findall(r"[^\x01-\x7f]", start)), _ENCODINGS.index(match.encoding)

    found = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # The library's own ranking expects prose, and takes some tables in UTF-8 for Windows-1252.
    return str(min(found, key=oddness))


def _quote_numbers_with_plus(toml: str) -> str:
    """Turn `+5` into `"+5"`, outside strings and comments. The parser would drop the sign."""
    pattern = f"(?P<unchanged>{_STRING_OR_COMMENT})|{_NUMBER_WITH_PLUS}"
    return re.sub(pattern, lambda found: found["unchanged"] or f'"{found[0]}"', toml)


def _without_collisions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A JSON object's members. A key may be repeated only with the same value."""
    table: dict[str, Any] = {}
    for key, value in pairs:
        if table.setdefault(key, value) is not value and table[key] != value:
            raise InputError(f"it gives {key[:80]} twice; keep one")
    return table


def _parse(text: str, suffix: str) -> dict[str, Any]:
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a\x00")
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # As pasted from a web page.
    if not text.strip():
        raise InputError("it is empty")
    is_json = text.lstrip().startswith("{") or suffix.lower() == ".json"
    try:
        if is_json:
            document = json.loads(text, object_pairs_hook=_without_collisions)
        else:
            document = tomllib.loads(_quote_numbers_with_plus(text))
    except InputError:
        raise
    except RecursionError:
        raise InputError("it is nested too deeply") from None
    except ValueError as error:
        raise InputError(f"it is not valid {'JSON' if is_json else 'TOML'}: {error}") from None
    if not isinstance(document, dict):
        raise InputError(f"it must hold one JSON object, not a {type(document).__name__}")
    return document


def read_document(path: PathLike) -> dict[str, Any]:
    """Read a TOML or JSON document, telling the two apart by content.

    A TOML number with a plus sign becomes text, since the sign makes it a change.
    """
    try:
        note_input(path)
        with expand(path).open("rb") as stream:
            data = stream.read(MAX_DOCUMENT_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_DOCUMENT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_DOCUMENT_BYTES >> 20} MiB")
    try:
        return _parse(decode(data), Path(path).suffix)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
