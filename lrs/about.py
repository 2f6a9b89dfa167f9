"""Constants that every layer may read."""

__version__ = "0.1.0"
SHIPPED_BUNDLE = "smollm2-360m"
