"""Guards that end a reply well: before it goes round in circles, and on a sentence when room runs out.

Each reads the answer in pieces. Its first `safe` characters may be shown, and once `ended`, no more may.
"""

import re
from collections import deque

_CLOSERS = r"[\"'”’)\]*_」』）]*"
_NO_ABBREVIATION = r"(?<!\be\.g\.)(?<!\bi\.e\.)(?<!\b(?:vs|Dr|Mr|Ms)\.)(?<!\bMrs\.)"
_STOPS, _WIDE_STOPS = ".!?…؟।", "。！？"
_SENTENCE_END = re.compile(
    rf"[{_STOPS}]{_NO_ABBREVIATION}{_CLOSERS}(?=\s)|[{_WIDE_STOPS}]{_CLOSERS}|(?<=\S)(?=[ \t]*\n)"
)
_MAYBE_AN_END = re.compile(rf"[{_STOPS}{_WIDE_STOPS}\n]")  # far quicker to look for
_LOOK_BACK = 8  # a sentence's end shows only when the space after it has come
_LIST_MARK = re.compile(r"\s*(?:[-*•+](?:\s+|$)|\(?\d{1,3}(?:[.)]\**(?:\s+|$)|$))")
_ONLY_A_MARK = re.compile(r"[\s#*(]*(?:\w+ )?\d{1,3}\.\**|[\s#*(]*[A-Za-z]\.\**")
_NEXT_LINE = re.compile(r"[ \t]*\n(?!\s*\n)")  # of a verse, or of a list with no marks
_LABELLED = re.compile(r"\W*\w+ \w+\W{0,3}[:–—-]")
_CODE_OR_TABLE = re.compile(r"(?:^|\n)(?: {4}|\t)(?![ \t]*(?:[-*•+]|\d+[.)]) )|^\s*\||[{}\[\],;]$|[={}]|\": ")
_WORD = re.compile(r"[\u3040-\u9fff]|\w+")
_UNITS = "one|two|three|four|five|six|seven|eight|nine"
_NUMBER = re.compile(
    rf"\b(?:\d+(?:st|nd|rd|th)?|(?:twen|thir|for|fif|six|seven|eigh|nine)ty(?:[ -](?:{_UNITS}))?|{_UNITS}"
    r"|ten|eleven|twelve|(?:thir|four|fif|six|seven|eigh|nine)teen"
    r"|first|second|third|(?:four|fif|six|seven|eigh|nin|ten)th)\b"
)
_WORDS_OF_A_SENTENCE = 6
_REPEATED_CHARACTERS = 100
_COUNTED_SENTENCES = 4
_STALE_CHARACTERS = 800
_PATTERNED_SENTENCES = 12
_SENTENCES_OF_A_PATTERN = 3
_RUN_ON_CHARACTERS = 320
_LONGEST_PHRASE = 100


def _sentence_end(text: str, start: int) -> int:
    """Where the first sentence or line ends, looking from `start`. The number of a list item is none."""
    while _MAYBE_AN_END.search(text, start) and (end := _SENTENCE_END.search(text, start)):
        line = text.rfind("\n", 0, end.start()) + 1
        if not _ONLY_A_MARK.fullmatch(text, line, end.end()) or text.startswith("\n", end.end()):
            return end.end()
        start = end.end() + 1
    return 0


def sentences(text: str) -> list[str]:
    """A line that has words but no full stop, such as a heading or a list's item, is one too."""
    found = []
    while end := _sentence_end(text, 0):
        found.append(text[:end])
        text = text[end:]
    return [each.strip() for each in (*found, text) if _WORD.search(each)]


class LoopGuard:
    """A loop is a run of sentences that were all said before, and that now repeat within the run.

    Anything new breaks the run, so refrains, and lists whose items share their details, are left alone.
    Sentences that differ only in counting up are the same, but not in a list. Code and tables never repeat.
    A list loops only when, for a long stretch, nothing is new but the numbers of its headings.
    Prose also loops when a dozen sentences running each change only a word or two of a recent one.
    """

    def __init__(self, begun: str = "", run_on: bool = True) -> None:
        """With `run_on`, a phrase that repeats with no sentence's end is a loop too."""
        self.safe, self.ended = 0, False
        self._run_on = run_on
        self._length = 0
        self._sentence = ""  # the one under way
        self._familiar = True  # so far it is the start of an earlier one
        self._earlier = ""
        self._keys: set[str] = set()
        self._run: dict[str, str] = {}
        self._repeated_characters = self._counted = self._stale_characters = 0
        self._uncounted: set[str] = set()
        self._recent: deque[set[str]] = deque(maxlen=_SENTENCES_OF_A_PATTERN)
        self._patterned = 0
        self._fenced = begun.count("```") % 2 == 1
        self._in_list = False

    def feed(self, piece: str, last: bool) -> None:
        start = len(self._sentence) - _LOOK_BACK  # a search takes one below 0 for 0
        self._sentence += piece
        self._length += len(piece)
        while not self.ended and (end := _sentence_end(self._sentence, start)):
            sentence, self._sentence, start = self._sentence[:end], self._sentence[end:], 0
            self._judge(sentence)
            self._familiar = True
        if len(self._sentence) > _RUN_ON_CHARACTERS and self._run_on and not (self.ended or self._fenced):
            self.ended = _is_periodic(self._sentence[-_RUN_ON_CHARACTERS:])
        if self.ended:
            return
        self._familiar = self._familiar and f"\0{_without_mark(self._sentence)}" in self._earlier
        if last or not (self._run or self._familiar) or len(self._sentence) > _RUN_ON_CHARACTERS:
            self.safe = self._length

    def _judge(self, sentence: str) -> None:
        end = self._length - len(self._sentence)
        body = _without_mark(sentence)
        if "\n" in sentence or end == len(sentence):
            self._in_list = len(body) < len(sentence.lstrip()) or bool(_LABELLED.match(body))
        self._fenced ^= sentence.count("```") % 2 == 1
        said = body.lower()
        words, uncounted = _WORD.findall(said), _uncounted(said)
        is_long = len(words) >= _WORDS_OF_A_SENTENCE
        key = uncounted if is_long and not self._in_list else said
        numbered = sentence.lstrip()[:1].isdigit() and not is_long
        exempt = self._fenced or numbered or _CODE_OR_TABLE.search(sentence) or not words
        if exempt or key not in self._keys:
            self._run.clear()
            self._repeated_characters = self._counted = 0
            self.safe = end
        else:
            if self._run.get(key) == said:
                self._repeated_characters += len(said)
            elif key in self._run:
                self._counted += 1
            self._run[key] = said
            if self.safe > end - len(sentence):  # its start has been shown, so it stays whole
                self.safe = end
            self.ended = (
                self._repeated_characters >= _REPEATED_CHARACTERS or self._counted >= _COUNTED_SENTENCES
            )
        if not exempt:
            self._count_stale(said, uncounted, repeated=said in self._keys)
        if exempt or self._in_list or _NEXT_LINE.match(sentence):
            self._patterned = 0
        elif is_long:
            self._count_patterned(set(words))
        if not exempt and key not in self._keys:
            self._keys.add(key)
            self._earlier += f"\0{body}"

    def _count_patterned(self, words: set[str]) -> None:
        alike = any(len(words - earlier) <= len(words) // 4 for earlier in self._recent)
        self._patterned = self._patterned + 1 if alike else 0
        self._recent.append(words)
        self.ended = self.ended or self._patterned >= _PATTERNED_SENTENCES

    def _count_stale(self, said: str, uncounted: str, repeated: bool) -> None:
        if uncounted not in self._uncounted:
            self._uncounted.add(uncounted)
            self._stale_characters = 0
        elif repeated:
            self._stale_characters += len(said)
            self.ended = self.ended or self._stale_characters >= _STALE_CHARACTERS


def _without_mark(sentence: str) -> str:
    mark = _LIST_MARK.match(sentence)
    return sentence[mark.end() :] if mark else sentence.lstrip()


def _uncounted(sentence: str) -> str:
    """Without its first number. If a second one changes too, the sentence tells something new."""
    if not (first := _NUMBER.search(sentence)):
        return sentence
    return _NUMBER.sub(lambda each: "#" if each[0] == first[0] else each[0], sentence)


def _is_periodic(text: str) -> bool:
    repeats = text.find(text[_LONGEST_PHRASE:]) < _LONGEST_PHRASE
    return repeats and any(map(str.isalpha, text)) and not _CODE_OR_TABLE.search(text.rstrip(", "))


class SentenceGuard:
    """Near the bound it shows whole sentences only, so that an unfinished last one can be left out."""

    def __init__(self) -> None:
        self.safe, self.ended = 0, False
        self.near = False  # the bound
        self.at_bound = False
        self._text = ""
        self._holds = False

    def feed(self, piece: str, last: bool) -> None:
        self._text += piece
        if self.near:
            start = max(len(self._text) - len(piece) - _LOOK_BACK, 0)
            text = f"{self._text} " if last else self._text
            while end := _sentence_end(text, start):
                if end >= self.safe and not self._is_heading(end):
                    self.safe, self._holds = end, True
                start = end + 1
        self.ended = self._holds and self.at_bound and self.safe < len(self._text)
        if not self._holds or (last and not self.ended):
            self.safe = len(self._text)

    def _is_heading(self, end: int) -> bool:
        line = self._text[self._text.rfind("\n", 0, end) + 1 : end].strip()
        return line.startswith("#") or line.endswith((":", ",", "：")) or bool(re.search(r"[\w:]\*\*$", line))
