"""Errors that a user can correct. The command prints them without a traceback."""


class RachelError(ValueError):
    """An invalid parameter, file or game. The message names the cause."""


class ModelFileError(RachelError):
    """A model file is missing, damaged or from a newer release."""


class RulesError(RachelError):
    """A game's rules raised an exception or broke the game protocol."""


class TrainingError(RachelError):
    """Training produced NaN or diverged. The model keeps its last valid weights."""


class UnsolvableError(RachelError):
    """No exact solution: the game is too large, or its chance is not discrete."""


class UnboundedError(UnsolvableError):
    """The return is unbounded."""
