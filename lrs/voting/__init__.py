"""Ranking, dropping and stopping attempts by their reward."""
