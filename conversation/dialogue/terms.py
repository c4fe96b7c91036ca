"""The words of a text that are worth searching for."""

import re
import sys
import threading
import unicodedata

import Stemmer

# Scripts written without spaces, or with endings joined on: Thai, Lao, Myanmar, Khmer, kana, Han and Hangul.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
_UNSPACED_RUN = re.compile(f"[{_UNSPACED}]+")
# `\w` leaves out the vowel signs of Indian scripts.
_WORD = re.compile(r"(?:[^\W_]|[\u0900-\u0963\u0966-\u0dff]){1,40}")

_COMMON = frozenset(
    """a about above after again all also am an and any anything are aren as at be because been before
    being both but by can could couldn d did didn do does doesn doing don done down during each else
    even ever for from had has have haven having he her here hers herself him himself his how i if
    in into is isn it its just ll m many may me might more most much must my myself no nor not now
    of off on once only or other our ours out over own re s same she should so some something such t
    than that the their theirs them then there these they this those through to too under until up
    us ve very was wasn we were what when where which while who whom whose why will with won would
    wouldn you your yours yourself""".split()  # noqa: SIM905
)

_stemmers = threading.local()  # one may not be shared between threads


def terms(text: str) -> list[str]:
    """Stems of words, and pairs of letters where a script has no spaces."""
    text = unicodedata.normalize("NFKC", text).casefold()
    pairs = []
    if not text.isascii():
        pairs = [
            run[at : at + 2] for run in _UNSPACED_RUN.findall(text) for at in range(max(len(run) - 1, 1))
        ]
        text = _UNSPACED_RUN.sub(" ", text)
    if not hasattr(_stemmers, "english"):
        _stemmers.english = Stemmer.Stemmer("english")
    words = [word for word in _WORD.findall(text) if word not in _COMMON]
    return [*map(sys.intern, _stemmers.english.stemWords(words)), *pairs]
