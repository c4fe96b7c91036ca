"""The transformers engine, which runs any causal language model."""
