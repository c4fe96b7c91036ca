"""Measures speed, memory and closeness, beside peers."""
