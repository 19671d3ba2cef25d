"""Tree search with a game's rules as the simulator."""
