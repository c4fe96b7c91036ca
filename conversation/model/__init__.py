"""Finding, loading and running a model."""
