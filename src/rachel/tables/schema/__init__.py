"""Column type inference and parsing."""
