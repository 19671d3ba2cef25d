"""The commands for games and agents."""
