"""Steering in Hugging Face Transformers."""
