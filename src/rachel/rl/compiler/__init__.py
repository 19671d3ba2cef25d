"""Running the rules of a game in batches: compiled where possible, and as plain Python where not."""
