"""Noticing a crisis, and answering it."""

from conversation.care.encoder_files import copy_encoder
from conversation.care.protocol import Care

__all__ = ["Care", "copy_encoder"]
