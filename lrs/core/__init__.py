"""The step, the networks it runs, its settings and the bundle format. Knows no engine."""
