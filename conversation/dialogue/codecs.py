"""Text to ids and back, from any thread, for both kinds of tokenizer that transformers has."""

import threading
from collections.abc import Sequence
from typing import Any, Protocol

from tokenizers import pre_tokenizers

BREAK = "\ufdd0"
"""No token spans this character, and it is no token itself. Unicode keeps it for a program's own use."""

Span = tuple[int, int, int]
"""A token's id, and where it starts and stops in the text."""


class Codec(Protocol):
    """None of these adds or skips a special token."""

    def encode(self, text: str) -> list[int]: ...

    def spans(self, text: str) -> list[Span]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


def codec_for(tokenizer: Any) -> Codec:
    """Takes the tokenizer over: a fast one is changed, so that it honours `BREAK`."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return _SlowCodec(tokenizer) if backend is None else _FastCodec(backend)


class _FastCodec:
    """Calls the Rust tokenizer itself, as its Python wrapper changes settings on each call, unsafely."""

    def __init__(self, backend: Any) -> None:
        backend.no_truncation()
        backend.no_padding()
        steps = [pre_tokenizers.Split(BREAK, "removed")]
        if backend.pre_tokenizer is not None:
            # ByteLevel would respell the break, and Metaspace would put a space after it.
            bytewise = b'"ByteLevel"' in backend.pre_tokenizer.__getstate__()
            steps.insert(1 if bytewise else 0, backend.pre_tokenizer)
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
        self._backend = backend

    def encode(self, text: str) -> list[int]:
        # The batch calls let go of the GIL, so the engine's thread runs meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def spans(self, text: str) -> list[Span]:
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        return [(token, *span) for token, span in zip(encoding.ids, encoding.offsets, strict=True)]

    def decode(self, ids: Sequence[int]) -> str:
        return self._backend.decode(ids, skip_special_tokens=False)


class _SlowCodec:
    """For tokenizers written in Python, which know no offsets and promise nothing about threads."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._size = len(tokenizer)
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        with self._lock:
            parts = [self._tokenizer.encode(part, add_special_tokens=False) for part in text.split(BREAK)]
        return [token for part in parts for token in part]

    def spans(self, text: str) -> list[Span]:
        spans, position = [], 0
        for token in self.encode(text):
            piece = self.decode([token])
            start = text.find(piece, position, position + len(piece) + 64)
            start, position = (position, position) if start < 0 else (start, start + len(piece))
            spans.append((token, start, position))
        return spans

    def decode(self, ids: Sequence[int]) -> str:
        known = [token for token in ids if token < self._size]
        with self._lock:
            return self._tokenizer.decode(known, clean_up_tokenization_spaces=False)
