"""What tic-tac-toe and Connect Four share: two players take turns to place a piece, and a line wins."""

from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rachel.core.validation import validate_int
from rachel.games.chance import Chance
from rachel.games.game import Game
from rachel.games.scene import Board, Cell, Scene

MARKS = ".XO"
_COLORS = None, "blue", "orange"
_DIRECTIONS = (0, 1), (1, 0), (1, 1), (1, -1)

type Array = NDArray[Any]
type State = tuple[Array, int]


class LineGame(Game):
    """The state is the board and the number of pieces on it. A cell is 0, or 1 + the player who holds it."""

    players = 2
    step_name = "move"

    def __init__(self, rows: int, columns: int, line: int) -> None:
        validate_int("rows", rows, 1, 30)
        validate_int("columns", columns, 1, 30)
        validate_int("line", line, 2, max(rows, columns, 2))
        self.rows, self.columns, self.line = rows, columns, line
        self.observations = spaces.Box(0, 1, (2 * rows * columns,), np.float32)

    def get_cell(self, board: Array, action: int) -> tuple[int, int]:
        """Return the row and the column of the action's piece."""
        raise NotImplementedError

    def start(self, chance: Chance) -> State:
        return np.zeros((self.rows, self.columns), np.int64), 0

    def turn(self, state: State) -> int:
        return state[1] % 2

    def move(self, state: State, action: int, chance: Chance) -> tuple[State, tuple[float, float], bool]:
        board, piece_count = state
        row, column = self.get_cell(board, action)
        board[row, column] = 1 + piece_count % 2
        for row_step, column_step in _DIRECTIONS:
            length = self.count_equal_pieces(board, row, column, row_step, column_step)
            if length + self.count_equal_pieces(board, row, column, -row_step, -column_step) > self.line:
                return (board, piece_count + 1), (-1.0, 1.0) if piece_count % 2 else (1.0, -1.0), True
        return (board, piece_count + 1), (0.0, 0.0), piece_count + 1 == board.size

    def count_equal_pieces(self, board: Array, row: int, column: int, row_step: int, column_step: int) -> int:
        """Count the consecutive equal pieces from this cell on, in one direction."""
        piece, length = board[row, column], 1
        row, column = row + row_step, column + column_step
        while 0 <= row < self.rows and 0 <= column < self.columns and board[row, column] == piece:
            row, column, length = row + row_step, column + column_step, length + 1
        return length

    def observe(self, state: State) -> Array:
        """The acting player's cells and then the opponent's, each row by row from the top."""
        cells, piece = state[0].ravel(), 1 + state[1] % 2
        observation = np.empty(2 * len(cells), np.float32)
        observation[: len(cells)], observation[len(cells) :] = cells == piece, cells == 3 - piece
        return observation

    def show(self, state: State) -> str:
        return "\n".join(" ".join(MARKS[cell] for cell in row) for row in state[0])

    def get_scene(self, state: State, player: int) -> Scene:
        board, winning_cells = state[0], self._find_winning_cells(state[0])
        has_gravity = self.actions < board.size  # the action is then the column

        def create_cell(row: int, column: int) -> Cell:
            piece, action = board[row, column], column if has_gravity else row * self.columns + column
            mark = MARKS[piece] if piece else ""
            label = f"Row {row + 1}, column {column + 1}: {mark or 'empty'}"
            return Cell(mark, action, _COLORS[piece], (row, column) in winning_cells, label)

        rows = [[create_cell(row, column) for column in range(self.columns)] for row in range(self.rows)]
        rules = f"Goal: be first to have {self.line} pieces in a row, a column or a diagonal."
        return [f"{rules} You play {MARKS[1 + player]}.", Board(rows, shape="disc" if has_gravity else "square")]

    def _find_winning_cells(self, board: Array) -> set[tuple[int, int]]:
        return {
            (row + offset * row_step, column + offset * column_step)
            for row, column in np.argwhere(board).tolist()
            for row_step, column_step in _DIRECTIONS
            if self.count_equal_pieces(board, row, column, row_step, column_step) >= self.line
            for offset in range(self.line)
        }
