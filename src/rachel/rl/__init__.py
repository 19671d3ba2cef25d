"""Reinforcement learning: environments, agents, solvers and evaluation."""
