"""A model's tokens, and how typed text is kept from becoming one that steers the model."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from conversation.dialogue.cache import TextCache
from conversation.dialogue.codecs import BREAK, Codec, codec_for

REPLACEMENT = "\ufffd"

_CACHED_CHARACTERS = 4_000_000
_USUAL_TOKEN_LENGTH = 4
_CUT_MARGIN = 16  # cutting a text changes how its last few tokens fall


class Vocabulary:
    """Safe to use from any thread."""

    def __init__(self, tokenizer: Any) -> None:
        added = tokenizer.added_tokens_decoder
        special = {token for token, entry in added.items() if entry.special} | set(tokenizer.all_special_ids)
        self.special = {token: str(tokenizer.convert_ids_to_tokens(token)) for token in special}
        # Some vocabularies add runs of white space or single letters, which are only text.
        self.control = self.special | {
            token: entry.content for token, entry in added.items() if len(entry.content.strip("▁ \t\r\n")) > 1
        }
        self.end_token: int | None = tokenizer.eos_token_id
        self.start_token: int | None = tokenizer.bos_token_id
        self._unknown = tokenizer.unk_token_id
        letter, wrapped = tokenizer.encode("a", add_special_tokens=False), tokenizer.encode("a")
        self.letter: list[int] = letter
        self.opening: list[int] = wrapped[: wrapped.index(letter[0])] if letter else []
        codec = codec_for(tokenizer)
        self.encode, self.spans, self.decode = codec.encode, codec.spans, codec.decode
        self.count = TextCache(lambda text: len(codec.encode(text)), _CACHED_CHARACTERS)
        self.plain_text = cache(partial(_plain_text, codec, letter))

    def encode_opened(self, text: str) -> list[int]:
        """With what the tokenizer puts in front of a text, unless the text itself starts with that."""
        ids = self.encode(text)
        return ids if ids[: len(self.opening)] == self.opening else self.opening + ids

    def leading_part(self, text: str, tokens: int) -> str:
        """The text, or a start of it that has more than `tokens`, which also bounds the work."""
        length = (tokens + _CUT_MARGIN) * 2 * _USUAL_TOKEN_LENGTH
        while length < len(text) and self.count(text[:length]) <= tokens + _CUT_MARGIN:
            length *= 2
        return text[:length]

    def trailing_ids(self, text: str, tokens: int) -> list[int]:
        """The last `tokens` of `encode_opened`, likewise."""
        length = (tokens + _CUT_MARGIN) * 2 * _USUAL_TOKEN_LENGTH
        while len(ids := self.encode_opened(text[-length:])) <= tokens + _CUT_MARGIN and length < len(text):
            length *= 2
        return ids[-tokens:]

    def as_text(self, typed: str) -> str:
        """The same text, with a `BREAK` inside whatever would have been a control token.

        It asks the tokenizer, since a normalizer can make a token's spelling out of other letters.
        """
        text = typed.replace(BREAK, REPLACEMENT)
        mends: tuple[Callable[[str], str], ...] = (_break_once, BREAK.join, lambda _: REPLACEMENT)
        for mend in mends:
            if self.control.keys().isdisjoint(self.encode(text)):
                break
            parts, position = [], 0
            for token, start, stop in self.spans(text):
                if self._is_spelled(token, text[start:stop]) and start >= position:
                    parts += [text[position:start], mend(text[start:stop])]
                    position = stop
            text = "".join(parts) + text[position:]
        return text

    def _is_spelled(self, token: int, source: str) -> bool:
        """The unknown token also stands for letters that the vocabulary lacks, and may stay for those."""
        return token in self.control and (token != self._unknown or self.control[token] in source)


def _plain_text(codec: Codec, letter: list[int], token: int) -> str:
    """What a token adds to a text. Empty if it is part of a character, or changes how the next is read."""
    before, once, twice = (codec.decode([*letter, *[token] * times]) for times in range(3))
    text = once[len(before) :]
    return text if twice == before + 2 * text and REPLACEMENT not in text else ""


def _break_once(spelling: str) -> str:
    inside = len(spelling) - len(spelling.lstrip()) + 1
    return spelling[:inside] + BREAK + spelling[inside:]
