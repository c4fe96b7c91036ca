"""Takes a character card's JSON out of a PNG or a CHARX archive, never unpacking more than the limit."""

import base64
import binascii
import io
import struct
import zipfile
import zlib
from collections.abc import Iterator

from conversation.errors import InputError, LimitError
from conversation.settings import Limits

PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
ZIP_SIGNATURE = b"PK\x03\x04"

_ZIP_ENTRY = b"PK\x01\x02"
_MOST_CHUNKS = 100_000
_MOST_FILES = 10_000


def card_in_png(data: bytes, label: str, limits: Limits) -> bytes:
    found: dict[bytes, tuple[bytes, bytes]] = {}
    for kind, body in _text_chunks(data, label):
        keyword, _, rest = body.partition(b"\0")
        found.setdefault(keyword.lower(), (kind, rest))
    keyword = b"ccv3" if b"ccv3" in found else b"chara"
    if keyword not in found:
        raise InputError(
            f"{label} has no `chara` or `ccv3` text chunk: use the card's original file, "
            "since editors and websites strip them."
        )
    try:
        text = _chunk_text(*found[keyword], limits.max_persona_bytes + 1)
        _check_unpacked(text, label, limits)
        # Some writers skip the base64, and some its padding.
        if text.lstrip().startswith(b"{"):
            return text
        text = text.translate(None, b" \t\r\n").rstrip(b"=")
        return base64.b64decode(text + b"=" * (-len(text) % 4), altchars=b"-_", validate=True)
    except (zlib.error, binascii.Error):
        raise InputError(f"The `{keyword.decode()}` chunk of {label} is damaged: export it again.") from None


def _text_chunks(data: bytes, label: str) -> Iterator[tuple[bytes, bytes]]:
    """Reads on past the image's end, where some writers put the card."""
    at = len(PNG_SIGNATURE)
    for _ in range(_MOST_CHUNKS):
        if at + 8 > len(data):
            return
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in (b"tEXt", b"zTXt", b"iTXt"):
            if at + 8 + length > len(data):
                raise InputError(f"{label} is cut short: download it again.")
            yield kind, data[at + 8 : at + 8 + length]
        at += length + 12
    raise LimitError(f"{label} has over {_MOST_CHUNKS:,} chunks: export the card as JSON.")


def _chunk_text(kind: bytes, body: bytes, most: int) -> bytes:
    if kind == b"tEXt":
        return body
    if kind == b"zTXt":
        compressed, text = True, body[1:]
    else:  # a flag, a method, a language and a translated keyword come first
        compressed, text = body[:1] == b"\1", body[2:].split(b"\0", 2)[-1]
    return zlib.decompressobj().decompress(text, most) if compressed else text


def card_in_charx(data: bytes, label: str, limits: Limits) -> bytes:
    if data.count(_ZIP_ENTRY) > _MOST_FILES:
        raise LimitError(f"{label} holds over {_MOST_FILES:,} files: use its card.json alone.")
    try:
        card = _unzipped_card(data, label, limits.max_persona_bytes + 1)
    except InputError:
        raise
    except Exception:  # zipfile lets out many built-in errors for a damaged archive
        raise InputError(f"{label} is not a readable zip archive: export the card again.") from None
    _check_unpacked(card, label, limits)
    return card


def _unzipped_card(data: bytes, label: str, most: int) -> bytes:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        entry = next((one for one in archive.infolist() if one.filename.lower() == "card.json"), None)
        if entry is None:
            raise InputError(f"{label} has no card.json at its top: export the card again.")
        # zipfile bounds what it unpacks at a time only for these two methods.
        if entry.flag_bits & 1 or entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise InputError(f"{label} is encrypted or unusually compressed: use its card.json alone.")
        with archive.open(entry) as file:
            return file.read(most)


def _check_unpacked(card: bytes, label: str, limits: Limits) -> None:
    if len(card) > limits.max_persona_bytes:
        raise LimitError(
            f"The card in {label} unpacks to over {limits.max_persona_bytes:,} bytes: "
            "shorten it, or raise `max_persona_bytes`."
        )
