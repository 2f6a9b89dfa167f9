"""Engines turn prompts into completions, steered or not."""
