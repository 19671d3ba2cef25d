"""What agents and solvers derive from a game's rules: its outcomes, its information structure, its tree, and CFR."""
