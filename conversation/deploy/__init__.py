"""From a checkout to a live endpoint."""
