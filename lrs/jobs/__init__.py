"""What users run. A job opens one model, and composes the packages below it."""
