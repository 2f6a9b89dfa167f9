"""Run each from the project's folder: python -m benchmarks.NAME."""
