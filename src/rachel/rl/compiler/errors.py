"""The two ways in which rules leave the compiled path. Neither reaches the user as an exception."""

import linecache
from pathlib import Path

type Location = tuple[str, int]  # file name and line number


class FallbackError(Exception):
    """Compiled code cannot give Python's result. Compiled code raises it at run time."""

    def __init__(self, reason: str, location: Location | None = None) -> None:
        super().__init__(reason, location)
        self.reason, self.location = reason, location

    def __str__(self) -> str:
        if self.location is None:
            return self.reason
        path, line = self.location
        source = linecache.getline(path, line).strip()
        return f"{self.reason} ({Path(path).name}, line {line}{f': {source}' if source else ''})"


class UnsupportedError(FallbackError):
    """The rules use a construct or a type that does not compile. `reason` names it, and what to write instead."""


class SourceError(UnsupportedError):
    """A function's source code is unavailable. Unlike other causes, this one is not cached."""
