"""How a conversation is written out for the model: what all formats share, and the two with no template."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from conversation.dialogue.cache import TextCache
from conversation.dialogue.text import label_pattern, paragraphs, well_formed
from conversation.dialogue.vocabulary import Vocabulary
from conversation.errors import InputError
from conversation.types import Message, Role

_CACHED_CHARACTERS = 4_000_000


@dataclass(frozen=True)
class Layout:
    """The parts of a prompt, in order. What changes by turn comes after the history, which stays cached."""

    system: Sequence[str] = ()
    history: Sequence[Message] = ()
    notes: Sequence[str] = ()
    recalled: str = ""
    newest: Sequence[Message] = ()


class Format(ABC):
    """Text in a `Layout` has been through `safe`."""

    takes_guidance = True  # a persona, notes and recalled turns
    turn_tokens: frozenset[int] = frozenset()  # what the model would write to start another turn
    turn_markers: tuple[str, ...] = ()

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.safe = TextCache(self._make_safe, _CACHED_CHARACTERS)

    @abstractmethod
    def render(self, layout: Layout) -> str: ...

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode_opened(text)

    def defuse(self, text: str) -> str:
        """Respell what this format would read as a role marker."""
        return text

    def size(self, text: str, most: int) -> int:
        """The tokens of a typed text, or some number above `most`."""
        return self.vocabulary.count(self.safe(self.vocabulary.leading_part(text, most)))

    @cached_property
    def wrapper_tokens(self) -> int:
        """What a turn takes beside its text, averaged over an exchange and rounded up."""
        turns = [Message("user", "a"), Message("assistant", "a")]
        once, twice = (self.encode(self.render(Layout(history=turns * n, newest=turns[:1]))) for n in (1, 2))
        return max((len(twice) - len(once) + 1) // 2 - self.vocabulary.count("a"), 1)

    def _make_safe(self, text: str) -> str:
        return self.vocabulary.as_text(self.defuse(well_formed(text)))


class MarkersFormat(Format):
    """Models were fine-tuned on these very bytes."""

    _LABELS: dict[Role, str] = {"user": "User:", "assistant": "Assistant:", "system": "<context>:"}  # noqa: RUF012
    _TYPED_MARKER = re.compile(r"<(?=(?:user|bot|context|assistant)>)", re.IGNORECASE)
    _TYPED_LABEL = label_pattern(["User", "Assistant"])

    def defuse(self, text: str) -> str:
        return self._TYPED_LABEL.sub(r"\g<0> ", self._TYPED_MARKER.sub("< ", text))

    def render(self, layout: Layout) -> str:
        newest = list(layout.newest)
        begun = f" {newest.pop().content}" if newest[-1].role == "assistant" else ""
        asked = newest.pop(0).content if newest and newest[0].role == "user" else ""
        turns = [*layout.history, *newest, *(Message("system", note) for note in layout.notes)]
        lines = [f"{self._LABELS[turn.role]} {turn.content}" for turn in turns]
        history = "\n".join(filter(None, [*lines, layout.recalled]))
        return f"<context>: {paragraphs(*layout.system)}\n{history}\n<user>: {asked}<bot> response:{begun}"


class EosFormat(Format):
    """For small dialogue models, which know only turns."""

    takes_guidance = False

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__(vocabulary)
        if vocabulary.end_token is None:
            raise InputError("The tokenizer has no end token: set `prompt_format` to markers.")
        self._end = vocabulary.special[vocabulary.end_token]

    def render(self, layout: Layout) -> str:
        texts = [*layout.system, *(turn.content for turn in (*layout.history, *layout.newest))]
        return self._end.join(texts) + ("" if layout.newest[-1].role == "assistant" else self._end)
