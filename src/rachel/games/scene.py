"""How a game describes a position for the playground to draw.

A game may define `get_scene(state, player)`, which returns what `player` sees: a list of boards, hands and strings.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

from rachel.core.validation import validate_choice, validate_int

COLORS = "blue", "orange", "green", "red", "purple", "black"


@dataclass(frozen=True)
class Cell:
    """A square of a board, or a card of a hand. A click plays `action`, while that is legal."""

    text: object = ""
    action: int | None = None
    color: str | None = None
    highlight: bool = False
    label: str = ""  # for screen readers, in place of `text`

    def __post_init__(self) -> None:
        if self.action is not None:
            validate_int("Cell.action", self.action, 0)
        if self.color is not None:
            validate_choice("color", self.color, COLORS)


@dataclass(frozen=True)
class Hand:
    """A row of cards. Each is a `Cell`, a value to print, or None for a card that is face down."""

    cards: Sequence[object]
    title: str = ""


@dataclass(frozen=True)
class Board:
    """A grid, row by row from the top. Each item is a `Cell`, a value to print, or None for a gap."""

    rows: Sequence[Sequence[object]]
    title: str = ""
    shape: Literal["square", "disc"] = "square"

    def __post_init__(self) -> None:
        validate_choice("shape", self.shape, ("square", "disc"))


type Scene = Sequence[Board | Hand | str]


@runtime_checkable
class SceneProvider(Protocol):
    """A game, or an `EpisodeFormatter` that adds details to its game's scene."""

    def get_scene(self, state: Any, player: int) -> Scene: ...
