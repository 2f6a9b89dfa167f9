"""Learning from right and wrong alone: sample from the steered model, grade, update, and repeat."""
