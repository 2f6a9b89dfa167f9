"""Paired comparisons, their reports, and the trace viewer."""
