"""Turns generated tokens into a reply, one token at a time."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from conversation.dialogue.filters import (
    END_THINK,
    THINK,
    OpeningLabelFilter,
    Place,
    ReasoningFilter,
    StopFilter,
    StripFilter,
)
from conversation.dialogue.formats import Format
from conversation.dialogue.vocabulary import REPLACEMENT, Vocabulary
from conversation.types import Script

_TURN_MARKERS = ("<user>:", "<bot>", "<context>:", "<assistant> response:")
_OWN_MARKERS = ("<bot> response:", "<assistant> response:", "<bot>:", "<bot>")
_MOST_PENDING_TOKENS = 32


@dataclass(frozen=True)
class ReplyRules:
    stops: Mapping[str, Place] = field(default_factory=dict)
    keep_stop: bool = False
    stop_tokens: frozenset[int] = frozenset()
    own_labels: tuple[str, ...] = ()
    tidy: bool = False  # part reasoning from the reply, and strip both
    starts_thinking: bool = False


def raw_rules(stops: Iterable[str], *, keep_stop: bool = False) -> ReplyRules:
    return ReplyRules(dict.fromkeys(filter(None, stops), Place.ANYWHERE), keep_stop)


def chat_rules(
    stops: Iterable[str], script: Script, user_name: str | None, prompt_format: Format, prompt: str
) -> ReplyRules:
    places, own_labels = {}, [*_OWN_MARKERS, *([f"{script.name}:"] if script.name else [])]
    if script.stop_on_labels:
        if name := (user_name or "").strip():
            places[f"{name}:"] = Place.LINE_START
        places |= dict.fromkeys(("User:", "Assistant:"), Place.SENTENCE_START)
        own_labels.append("Assistant:")
    anywhere = (*_TURN_MARKERS, *prompt_format.turn_markers, *script.stop, *stops)
    return ReplyRules(
        places | dict.fromkeys(filter(None, anywhere), Place.ANYWHERE),
        stop_tokens=prompt_format.turn_tokens,
        own_labels=tuple(own_labels),
        tidy=True,
        starts_thinking=prompt.rstrip().endswith(THINK),
    )


class Detokenizer:
    """Gives each token's text, with its leading space, and never half a character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode = vocabulary.decode
        self._pending: list[int] = []
        self._given = 0  # characters of the context and the pending tokens
        self._follow(vocabulary.letter)

    def feed(self, token: int) -> str:
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        whole = text.rstrip(REPLACEMENT)
        new = whole[self._given :]
        if len(whole) == len(text) or len(self._pending) > _MOST_PENDING_TOKENS:
            self._follow(self._pending)
        else:
            self._given = max(self._given, len(whole))
        return new.replace(REPLACEMENT, "")

    def _follow(self, context: list[int]) -> None:
        """A decoder drops the space from a text's first token, so each is decoded after the one before."""
        self._context, self._pending = context, []
        self._given = len(self._decode(context))


class ReplyText:
    """Applies the rules to text that comes in pieces."""

    def __init__(self, rules: ReplyRules) -> None:
        self._reasoning = ReasoningFilter(thinking=rules.starts_thinking) if rules.tidy else None
        self._label = OpeningLabelFilter(rules.own_labels)
        self._stop = StopFilter(rules.stops, keep_stop=rules.keep_stop)
        self._strip_answer, self._strip_thought = StripFilter(), StripFilter()

    @property
    def stopped(self) -> bool:
        return self._stop.stopped

    def feed(self, piece: str, last: bool = False) -> tuple[str, str]:
        """What the piece adds to the reply, and to the reasoning."""
        if self._reasoning is None:
            return self._stop.feed(piece, last), ""
        answer = thought = ""
        for thinking, text in self._reasoning.feed(piece, last):
            if thinking:
                thought += text
            else:
                answer += self._stop.feed(self._label.feed(text, False), False)
            if self.stopped:
                break
        if last and not self.stopped:
            answer += self._stop.feed(self._label.feed("", True), True)
        return self._strip_answer.feed(answer), self._strip_thought.feed(thought)


class ReplyReader:
    """Applies the rules to tokens."""

    def __init__(self, vocabulary: Vocabulary, rules: ReplyRules) -> None:
        self._special, self._rules = vocabulary.special, rules
        self._detokenizer = Detokenizer(vocabulary)
        self._text = ReplyText(rules)
        self.stopped = False

    def feed(self, token: int, *, is_end: bool, last: bool) -> tuple[str, str, str]:
        """The token's own text, and what it adds to the reply and to the reasoning."""
        spelling = self._special.get(token)
        if spelling is None:
            own = self._detokenizer.feed(token)
            piece = "" if is_end else own
        else:
            filtered = spelling in (THINK, END_THINK, *self._rules.own_labels)
            own, piece = spelling, spelling if filtered else ""
        asked = spelling is not None and not piece and any(spelling in stop for stop in self._rules.stops)
        if not is_end and (asked or token in self._rules.stop_tokens):
            self.stopped, piece = True, own if self._rules.keep_stop else ""
        answer, thought = self._text.feed(piece, last or is_end or self.stopped)
        self.stopped = self.stopped or self._text.stopped
        return own, answer, thought
