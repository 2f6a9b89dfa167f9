"""From problems to a bundle."""
