"""Parts the marked spans of a reply, which are a model's reasoning and its tool calls, from its answer."""

import copy
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

Kind = Literal["answer", "reasoning", "call"]
Run = tuple[Kind, str]


@dataclass(frozen=True)
class Marker:
    """With no `closing`, a call runs to the end of the turn, and any other only announces the answer."""

    kind: Kind
    opening: str
    closing: str = ""
    lead_out: str = ""  # what must follow `closing` before the model will answer
    # The rest is for calls.
    first_only: bool = False  # it counts only before any answer
    is_whole: Callable[[str], bool] = bool  # until this holds for the text, a closing is part of an argument
    may_be_answer: bool = False  # if it is never whole


# gpt-oss writes each channel as a message of its own.
_NEXT_MESSAGE, _FINAL_CHANNEL = "<|start|>assistant", "<|channel|>final<|message|>"

# These mean nothing else, so they count for every model, whatever its template shows.
_KNOWN = (
    Marker("reasoning", "<think>", "</think>"),
    Marker("reasoning", "<thinking>", "</thinking>"),
    Marker("reasoning", "<thought>", "</thought>"),
    Marker("reasoning", "<|begin_of_thought|>", "<|end_of_thought|>"),
    Marker("reasoning", "[THINK]", "[/THINK]"),
    Marker("reasoning", "◁think▷", "◁/think▷"),
    Marker("reasoning", "<seed:think>", "</seed:think>"),
    Marker("reasoning", "<|channel>thought", "<channel|>"),
    Marker("reasoning", "<|inner_prefix|>", "<|inner_suffix|>"),
    Marker("reasoning", "<|START_THINKING|>", "<|END_THINKING|>"),
    Marker("reasoning", "<|channel|>analysis<|message|>", "<|end|>", _NEXT_MESSAGE + _FINAL_CHANNEL),
    Marker("reasoning", "<|channel|>commentary<|message|>", "<|end|>", _NEXT_MESSAGE + _FINAL_CHANNEL),
    Marker("answer", "<|begin_of_solution|>", "<|end_of_solution|>"),
    Marker("answer", _NEXT_MESSAGE),
    Marker("answer", _FINAL_CHANNEL),
    Marker("answer", "<|START_RESPONSE|>"),
    Marker("answer", "<|START_TEXT|>"),
)
# These could be a reply's own words, so they count only if the template holds their closing.
_IF_IN_TEMPLATE = (
    Marker("reasoning", "Here are my reasoning steps:", "[BEGIN FINAL RESPONSE]"),
    Marker("answer", "[BEGIN FINAL RESPONSE]", "[END FINAL RESPONSE]"),
    Marker("reasoning", "Here is my thought process:", "Here is my response:"),
    Marker("answer", "<response>", "</response>"),
    Marker("answer", "<answer>", "</answer>"),
)
_SENTENCE_ENDS = ".!?。！？\n"
_MENTION = re.compile(r" (?:is|and|or|tags?|blocks?|marks|means|opens|starts)\b")
_MAYBE_A_MENTION = re.compile(r"(?: [a-z]{0,6})?")


class Markers:
    """The markers of one model."""

    def __init__(self, template: str = "", learned: Iterable[Marker] = ()) -> None:
        self._index((*_KNOWN, *(each for each in _IF_IN_TEMPLATE if each.closing in template), *learned))

    def with_calls(self, calls: Iterable[Marker], alone: bool = False) -> "Markers":
        markers = copy.copy(self)
        markers._index(() if alone else self.all, tuple(calls))
        return markers

    def _index(self, others: tuple[Marker, ...], calls: tuple[Marker, ...] = ()) -> None:
        self.all, self.calls = others, calls
        self.by_opening = {marker.opening: marker for marker in self.all}
        self.spellings = frozenset(filter(None, (*self.by_opening, *(each.closing for each in self.all))))
        initials = {re.escape(each[0]) for each in (*self.spellings, *(call.opening for call in calls))}
        self.initials = re.compile("|".join(initials))
        self._any = re.compile("|".join(map(re.escape, self.spellings)))

    def left_open(self, prompt: str) -> Marker | None:
        """The thought that a template has begun for the model."""
        end = prompt[-200:].rstrip()
        return next(
            (each for each in self.all if each.kind == "reasoning" and end.endswith(each.opening)), None
        )

    def answer_of(self, reply: str) -> str:
        """An earlier reply without its reasoning."""
        if not self._any.search(reply):
            return reply
        parser = SpanParser(self)
        answer = "".join(text for kind, text in parser.feed(reply, True) if kind == "answer")
        # A closing with no opening ends a thought that the template began.
        return answer[parser.unopened_until :].strip() or answer.strip()


class SpanParser:
    """Takes text in pieces of any size, and holds back what might yet become a marker.

    A marker counts before the answer has begun. Later it counts only at the start of a line or a sentence,
    outside code blocks, and with no space after it. Anywhere else it is prose. A call may open anywhere
    in the answer. It gives an empty run when it opens, and its whole text when it closes.
    """

    def __init__(self, markers: Markers, inside: Marker | None = None) -> None:
        self._markers, self.inside = markers, inside
        self._answer = ""
        self._held = self._call = ""
        self._skip_space = False  # or a stop string such as "\n" would end the answer before it began
        self.unopened_until = 0  # where in the answer the last closing with no opening stood

    @property
    def thinking(self) -> bool:
        return self.inside is not None and self.inside.kind == "reasoning"

    @property
    def open_call(self) -> str:
        """A call that is under way, from its opening on."""
        return self.inside.opening + self._call if self.inside and self.inside.kind == "call" else ""

    def expects(self, spelling: str) -> bool:
        """Whether a control token is part of a marker here, and so does not end the turn."""
        if self.inside:
            return self.inside.kind == "call" or spelling in self.inside.closing
        begun = self._held + spelling
        if any(call.opening.startswith(begun) for call in self._possible_calls()):
            return True
        return not self._answer.strip() and any(each.startswith(begun) for each in self._markers.by_opening)

    def feed(self, piece: str, last: bool) -> list[Run]:
        flowing = not (self.inside or self._held or self._skip_space)
        if piece and flowing and not self._markers.initials.search(piece):
            self._answer += piece  # most tokens
            return [("answer", piece)]
        text, self._held = self._held + piece, ""
        runs: list[Run] = []
        while text:
            text = (
                self._within(self.inside, text, last, runs)
                if self.inside
                else self._outside(text, last, runs)
            )
        if last and self.inside and self.inside.kind == "call":
            said = self.inside.may_be_answer and not self.inside.is_whole(self._call)
            runs.append(("answer", self.open_call) if said else ("call", self._call or " "))
            self.inside = None
        return runs

    def _possible_calls(self) -> list[Marker]:
        return [call for call in self._markers.calls if not (call.first_only and self._answer.strip())]

    def _within_call(self, marker: Marker, text: str, runs: list[Run]) -> str:
        end = max(len(self._call) - len(marker.closing), -1)
        self._call += text
        while marker.closing and (end := self._call.find(marker.closing, end + 1)) >= 0:
            if marker.is_whole(self._call[:end]):
                runs.append(("call", self._call[:end]))
                self.inside, self._skip_space = None, True
                return self._call[end + len(marker.closing) :]
        return ""

    def _within(self, marker: Marker, text: str, last: bool, runs: list[Run]) -> str:
        if marker.kind == "call":
            return self._within_call(marker, text, runs)
        body, closing, rest = text.partition(marker.closing)
        if closing:
            self.inside, self._skip_space = None, True
        elif marker.closing[0] in body:
            sizes = range(len(marker.closing) - 1, 0, -1)
            if size := next((size for size in sizes if body.endswith(marker.closing[:size])), 0):
                body, self._held = body[:-size], "" if last else body[-size:]
        self._emit(marker.kind, body, runs)
        return rest

    def _outside(self, text: str, last: bool, runs: list[Run]) -> str:
        initial = self._markers.initials.search(text)
        if not initial or initial.start():
            end = initial.start() if initial else len(text)
            self._emit("answer", text[:end], runs)
            return text[end:]
        calls = self._possible_calls()
        if call := next((call for call in calls if text.startswith(call.opening)), None):
            self.inside, self._call = call, ""
            runs.append(("call", ""))
            return text[len(call.opening) :]
        too_soon = not last and any(call.opening.startswith(text) for call in calls)
        spelling = None if too_soon else self._marker_at(text, last)
        if spelling is None:
            self._held = text
            return ""
        if not spelling:
            self._emit("answer", text[0], runs)
            return text[1:]
        marker, self._skip_space = self._markers.by_opening.get(spelling), True
        if marker is None:
            self.unopened_until = len(self._answer)
        elif marker.closing:
            self.inside = marker
        return text[len(spelling) :]

    def _marker_at(self, text: str, last: bool) -> str | None:
        """The marker that the text starts with. Empty if there is none, and None if it is too soon to say."""
        answer, spellings = self._answer, self._markers.spellings
        if answer.strip() and answer.rstrip(" ")[-1] not in _SENTENCE_ENDS:
            return ""
        if answer.strip() and answer[-1] == " ":  # there, a closing with no opening is a mention
            spellings = frozenset(self._markers.by_opening)
        spelling = next((each for each in spellings if text.startswith(each)), "")
        if not spelling:
            return None if not last and any(each.startswith(text) for each in spellings) else ""
        pairs = (each for each in self._markers.all if spelling in (each.opening, each.closing))
        if answer.count("```") % 2 or any(each.opening in answer for each in pairs):
            return ""
        if spelling not in self._markers.by_opening or not self._markers.by_opening[spelling].closing:
            return spelling
        if not last and _MAYBE_A_MENTION.fullmatch(text, len(spelling)):
            return None
        mentioned = (
            text.startswith(" ", len(spelling)) if answer.strip() else _MENTION.match(text, len(spelling))
        )
        return "" if mentioned else spelling

    def _emit(self, kind: Kind, text: str, runs: list[Run]) -> None:
        if kind == "answer":
            if self._skip_space and not self._answer.strip():
                text = text.lstrip()
            self._answer += text
            self._skip_space = self._skip_space and not text
        if text:
            runs.append((kind, text))
