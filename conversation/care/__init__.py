"""Noticing a crisis, and answering it."""
