"""Tic-tac-toe, on a board of any size."""

from rachel.games.line_game import Array, LineGame, State


class TicTacToe(LineGame):
    """The action is the cell, counted row by row from the top left."""

    def __init__(self, rows: int = 3, columns: int = 3, line: int = 3) -> None:
        super().__init__(rows, columns, line)
        self.actions = rows * columns

    def get_cell(self, board: Array, action: int) -> tuple[int, int]:
        return action // self.columns, action % self.columns

    def legal(self, state: State, action: int) -> bool:
        return state[0][action // self.columns, action % self.columns] == 0

    def name_action(self, state: State, action: int) -> str:
        return f"row {action // self.columns + 1}, column {action % self.columns + 1}"
