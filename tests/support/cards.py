"""Builds persona files in memory, and reads them as the library does."""

import base64
import io
import json
import struct
import zipfile
import zlib
from functools import cache

from conversation.personas import script_for
from conversation.personas.files import from_bytes
from conversation.settings import Limits
from conversation.types import Message

MODELFILE = '''\
# A ferry's help desk
FROM llama3.2
PARAMETER temperature 0.4
PARAMETER stop "Over and out"
SYSTEM """
You run the Île Verte ferry.
Be brief.
"""
MESSAGE user When do you sail?
MESSAGE assistant At nine.
'''

TOML = '''\
format = 1
name = "Inès"
instructions = """
You are {{char}}.
You run the ferry."""
greeting = "All aboard, {{user}}!"
stop = ["Over and out"]

[sampling]
top_p = 0.5

[[examples]]
messages = [{ role = "user", content = "When?" }, { role = "assistant", content = "At nine." }]

[[lore]]
keys = ["tide"]
content = "Low tide is at noon."

[[lore]]
keys = ["/f[ao]g/i"]
content = "No sailing in fog."
'''


def card(version=2, **fields):
    data = {"name": "Inès", "description": "{{char}} runs the ferry.", **fields}
    if version == 1:
        return data
    return {"spec": f"chara_card_v{version}", "spec_version": f"{version}.0", "data": data}


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def text_chunk(keyword, value, kind="tEXt"):
    """`kind` is tEXt, zTXt, iTXt, or iTXt+ for a compressed one."""
    text = base64.b64encode(json.dumps(value, ensure_ascii=False).encode())
    body = {
        "tEXt": text,
        "zTXt": b"\0" + zlib.compress(text),
        "iTXt": b"\0\0en\0card\0" + text,
        "iTXt+": b"\1\0\0\0" + zlib.compress(text),
    }[kind]
    return chunk(kind[:4].encode(), keyword.encode() + b"\0" + body)


def png(*chunks, place=1):
    """One pixel. Place 1 is before its data, 2 after it, and 3 after the image's end."""
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 8, 0, 0, 0, 0))
    parts = [header, chunk(b"IDAT", zlib.compress(b"\0\0")), chunk(b"IEND", b"")]
    return b"".join([b"\x89PNG\r\n\x1a\n", *parts[:place], *chunks, *parts[place:]])


def charx(files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", method) as archive:
        for name, content in files.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return buffer.getvalue()


def read(content, name="ines.json", **limits):
    """From bytes, text, or a value to write as JSON."""
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    return from_bytes(text.encode() if isinstance(text, str) else text, name, Limits(**limits))


def script(persona, *texts, user_name=None):
    """The texts take turns, and the last is the user's. A word is a token."""
    messages = [
        Message("user" if (len(texts) - n) % 2 else "assistant", text) for n, text in enumerate(texts)
    ]
    return script_for(persona, messages, user_name, lambda text: len(text.split()))


@cache
def sample_files():
    """One of each format, by its name."""
    entry = {"keys": ["t(i)+de"], "use_regex": True, "content": "@@scan_depth 2\n{{random:a,b}}"}
    full = card(3, mes_example="<START>\n{{user}}: Hi", character_book={"entries": [entry]})
    return {
        "a.toml": TOML.encode(),
        "Modelfile": MODELFILE.encode(),
        "a.json": json.dumps(full).encode(),
        "a.png": png(text_chunk("chara", card()), text_chunk("ccv3", card(3), "iTXt+")),
        "a.charx": charx({"card.json": json.dumps(card(3))}),
    }


def spliced(data, splices):
    """Each splice is a place, how many bytes to cut there, and what to put in."""
    for at, length, replacement in splices:
        at %= len(data) + 1
        data = data[:at] + replacement + data[at + length :]
    return data
