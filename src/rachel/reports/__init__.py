"""Plots, as functions that return Matplotlib figures, text summaries, and HTML reports."""
