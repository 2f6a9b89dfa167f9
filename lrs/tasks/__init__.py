"""Problem files, prompts and grading."""
