"""A user's file, as typed columns."""
