"""Decides whether one text shows risk."""

from conversation.care.patterns import Patterns


class Detector:
    def __init__(self, model: str | None = None) -> None:
        self._patterns = Patterns()
        self.warnings: tuple[str, ...] = ()

    def at_risk(self, text: str) -> bool:
        return self._patterns.mentions_risk(text)
