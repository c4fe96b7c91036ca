"""A tiny config for each way in which the Llama family's members differ."""

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
    "rope_theta": 10_000.0,
}
FAMILIES = {
    "llama": ("llama", {}),
    "tied head": ("llama", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "no shared keys": ("llama", {"num_key_value_heads": 4}),
    "odd sizes": ("llama", {"hidden_size": 60, "num_attention_heads": 3, "num_key_value_heads": 1}),
    "llama3 rope": ("llama", {"rope_scaling": LLAMA3_ROPE}),
    "sliding window": ("mistral", {"sliding_window": 9}),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {}),
}
