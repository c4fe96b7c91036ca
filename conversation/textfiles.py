"""Reads text and TOML the way editors really save them."""

import codecs
import tomllib
from pathlib import Path
from typing import Any

from conversation.errors import InputError, LimitError

# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(most + 1)
    except OSError as error:
        raise InputError(f"{path} can't be read ({error.strerror}): check the path.") from None
    if len(data) > most:
        raise LimitError(f"{path} is larger than the limit of {most:,} bytes.")
    return data


def decode(data: bytes, label: str) -> str:
    """Text with no byte order mark and with `\\n` line ends. `label` names the source in an error."""
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InputError(f"{label}, line {line}: this is not {encoding.upper()}; save it as UTF-8.") from None
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # UTF-16 with no mark shows itself by the zero half of an ASCII first character.
    if len(data) >= 2 and (data[0] == 0) != (data[1] == 0):
        return "utf-16-be" if data[0] == 0 else "utf-16-le"
    return "utf-8"


def parse_toml(text: str, label: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{label} is not valid TOML: {error}.") from None
    except RecursionError:
        raise InputError(f"{label} is nested too deeply.") from None


def plain_key(key: str) -> str:
    """`History-Tokens` and `history tokens` both mean `history_tokens`."""
    return key.strip().lower().replace("-", "_").replace(" ", "_")
