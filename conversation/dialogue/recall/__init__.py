"""Brings back the dropped turns that bear on the newest message."""

from conversation.dialogue.recall.passage import Recall

__all__ = ["Recall"]
