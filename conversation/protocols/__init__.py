"""Payloads to requests, and events to results. No HTTP."""
