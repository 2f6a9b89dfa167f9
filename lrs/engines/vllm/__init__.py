"""Steering inside stock vLLM. Imported by every vLLM process, so it loads nothing."""

KEY = "latent_steering"
"""in `additional_config`, on outputs and in responses"""
DEFAULTS_KEY = "latent_steering_defaults"
