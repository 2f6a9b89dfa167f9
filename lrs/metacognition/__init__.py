"""Knowing when to trust, retry or stop, and measuring how well a model knows itself."""
