"""Answers to a designer's questions about a game: balance, length, skill and the use of each action."""
