"""Messages to prompts, and tokens to replies."""
