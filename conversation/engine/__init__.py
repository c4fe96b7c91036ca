"""Ids in, tokens out."""
