"""Exact solvers, and lookahead search. No agent imports this package."""
