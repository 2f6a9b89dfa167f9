"""Everything that is chosen on validation problems."""
