"""Knowing when to trust, retry or stop, and measuring how well a model knows itself."""

RULE_SIGNALS = ("fok", "jol", "confidence", "reward")
"""what a decision rule may read"""
