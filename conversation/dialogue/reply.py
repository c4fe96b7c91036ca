"""Turns generated tokens into a reply, one token at a time."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from conversation.dialogue.essentials import split_messages
from conversation.dialogue.filters import OpeningLabelFilter, Place, StopFilter, StripFilter
from conversation.dialogue.formats import Format
from conversation.dialogue.spans import Marker, Markers, SpanParser
from conversation.dialogue.text import without_middle
from conversation.dialogue.tools.offer import Offer
from conversation.dialogue.vocabulary import REPLACEMENT, Vocabulary
from conversation.types import Message, Script

_TURN_MARKERS = ("<user>:", "<bot>", "<context>:", "<assistant> response:")
_OWN_MARKERS = ("<bot> response:", "<assistant> response:", "<bot>:", "<bot>")
_MOST_PENDING_TOKENS = 32
_RECENT_MESSAGES = 16
_MOST_BEGUN_CHARACTERS = 20_000


@dataclass(frozen=True)
class ReplyRules:
    stops: Mapping[str, Place] = field(default_factory=dict)
    keep_stop: bool = False
    stop_tokens: frozenset[int] = frozenset()
    own_labels: tuple[str, ...] = ()
    markers: Markers | None = None  # with them, reasoning is parted from the reply, and both are stripped
    starts_inside: Marker | None = None
    begun: str = ""  # the start of a reply that is being continued


def raw_rules(stops: Iterable[str], *, keep_stop: bool = False) -> ReplyRules:
    return ReplyRules(dict.fromkeys(filter(None, stops), Place.ANYWHERE), keep_stop)


def chat_rules(
    stops: Iterable[str],
    script: Script,
    user_name: str | None,
    prompt_format: Format,
    prompt: str,
    messages: Sequence[Message] = (),
) -> ReplyRules:
    recent, begun = messages[-_RECENT_MESSAGES:], split_messages(messages).begun if messages else ""
    voices = {message.name for message in recent if message.role == "assistant"} - {""}
    # Where the model plays several parts, its label says which of them speaks.
    own_names = {script.name, *(voices if len(voices) == 1 else ())} - {""}
    places, own_labels = {}, [*_OWN_MARKERS, *(f"{name}:" for name in own_names)]
    if script.stop_on_labels:
        users = {(user_name or "").strip(), *(message.name for message in recent if message.role == "user")}
        places = {f"{name}:": Place.LINE_START for name in users if name}
        places |= dict.fromkeys(("User:", "Assistant:"), Place.SENTENCE_START)
        own_labels.append("Assistant:")
    anywhere = (*_TURN_MARKERS, *prompt_format.turn_markers, *script.stop, *stops)
    return ReplyRules(
        places | dict.fromkeys(filter(None, anywhere), Place.ANYWHERE),
        stop_tokens=prompt_format.turn_tokens,
        own_labels=() if begun else tuple(own_labels),
        markers=prompt_format.markers,
        starts_inside=None if begun else prompt_format.markers.left_open(prompt),
        begun=begun,
    )


def with_calls(rules: ReplyRules, offer: Offer) -> ReplyRules:
    """The same rules, with calls parted from the reply. Raw rules gain no other markers."""
    markers = (rules.markers or Markers()).with_calls(offer.markers(), alone=rules.markers is None)
    own_result = {offer.form.result: Place.ANYWHERE} if offer.form.result else {}
    return replace(rules, markers=markers, stops={**rules.stops, **own_result})


class Detokenizer:
    """Gives each token's text, with its leading space, and never half a character."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._decode, self._plain_text = vocabulary.decode, vocabulary.plain_text
        # A decoder drops the space from a text's first token, so each is decoded after the one before.
        self._context = vocabulary.letter
        self._pending: list[int] = []
        self._given = 0  # characters of the context and the pending tokens
        self._after_plain = True

    def feed(self, token: int) -> str:
        plain = self._plain_text(token)
        if plain and self._after_plain:
            self._context = [token]
            return plain
        if not self._pending:
            self._given = len(self._decode(self._context))
        self._pending.append(token)
        text = self._decode(self._context + self._pending)
        whole = text.rstrip(REPLACEMENT)
        new, self._given = whole[self._given :], max(self._given, len(whole))
        if len(whole) == len(text) or len(self._pending) > _MOST_PENDING_TOKENS:
            self._context, self._pending = self._pending, []
        self._after_plain = bool(plain) and not self._pending
        return new.replace(REPLACEMENT, "")


def token_text(vocabulary: Vocabulary, token: int) -> str:
    """The text of a token on its own, with its leading space."""
    return vocabulary.special.get(token) or Detokenizer(vocabulary).feed(token)


class ReplyText:
    """Applies the rules to text that comes in pieces."""

    def __init__(self, rules: ReplyRules) -> None:
        self.spans = SpanParser(rules.markers, rules.starts_inside) if rules.markers else None
        if self.spans:
            self.spans.feed(without_middle(rules.begun, _MOST_BEGUN_CHARACTERS), True)
        self._label = OpeningLabelFilter(rules.own_labels)
        self._stop = StopFilter(rules.stops, keep_stop=rules.keep_stop, begun=rules.begun)
        self._strip_answer = StripFilter(keep_leading=bool(rules.begun[-1:].strip(" ")))
        self._strip_thought = StripFilter()
        self.call_texts: list[str] = []

    @property
    def stopped(self) -> bool:
        return self._stop.stopped

    def feed(self, piece: str, last: bool = False) -> tuple[str, str]:
        """What the piece adds to the reply, and to the reasoning."""
        if self.spans is None:
            return self._stop.feed(piece, last), ""
        answer = thought = ""
        for kind, text in self.spans.feed(piece, last):
            if kind == "reasoning":
                thought += text
            elif kind == "call":
                answer += self._stop.feed(self._label.feed("", True), True)  # what came before it is whole
                self.call_texts += [text] * bool(text)
            else:
                answer += self._stop.feed(self._label.feed(text, False), False)
            if self._stop.stopped:
                break
        if last and not self.stopped:
            answer += self._stop.feed(self._label.feed("", True), True)
        return self._strip_answer.feed(answer), thought and self._strip_thought.feed(thought)


class ReplyReader:
    """Applies the rules to tokens."""

    def __init__(self, vocabulary: Vocabulary, rules: ReplyRules) -> None:
        self._special, self._rules = vocabulary.special, rules
        self._detokenizer = Detokenizer(vocabulary)
        self._text = ReplyText(rules)
        self.call_texts = self._text.call_texts  # of the calls that have ended, whole or not
        self.stopped = False

    @property
    def thinking(self) -> bool:
        return self._text.spans is not None and self._text.spans.thinking

    @property
    def open_call(self) -> str:
        return self._text.spans.open_call if self._text.spans else ""

    @property
    def end_of_thought(self) -> str:
        """What closes the open thought, so that the model answers."""
        marker = self._text.spans.inside if self._text.spans else None
        return f"\n{marker.closing}{marker.lead_out}" if marker else ""

    def feed(self, token: int, *, is_end: bool, last: bool) -> tuple[str, str, str]:
        """The token's own text, and what it adds to the reply and to the reasoning."""
        spelling, rules, spans = self._special.get(token), self._rules, self._text.spans
        if spelling is None:
            own = self._detokenizer.feed(token)
            piece = "" if is_end else own
        else:
            marks = rules.markers is not None and spelling in rules.markers.spellings
            own, piece = spelling, spelling if (marks or spelling in rules.own_labels) and not is_end else ""
        if (spelling or token in rules.stop_tokens) and not is_end:
            if spans and spans.expects(own):
                piece = own
            elif token in rules.stop_tokens or (not piece and any(own in stop for stop in rules.stops)):
                self.stopped, piece = True, own if rules.keep_stop else ""
        answer, thought = self._text.feed(piece, last or is_end or self.stopped)
        self.stopped = self.stopped or self._text.stopped
        return own, answer, thought
