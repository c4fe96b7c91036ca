"""Noticing a crisis, and answering it."""

from conversation.care.protocol import Care

__all__ = ["Care"]
