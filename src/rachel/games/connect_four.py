"""Connect Four, on a board of any size."""

from rachel.games.line_game import Array, LineGame, State


class ConnectFour(LineGame):
    """The action is the column. The piece falls to its lowest free cell."""

    def __init__(self, rows: int = 6, columns: int = 7, line: int = 4) -> None:
        super().__init__(rows, columns, line)
        self.actions = columns

    def get_cell(self, board: Array, action: int) -> tuple[int, int]:
        row = self.rows - 1
        while board[row, action] != 0:
            row -= 1
        return row, action

    def legal(self, state: State, action: int) -> bool:
        return state[0][0, action] == 0

    def name_action(self, state: State, action: int) -> str:
        return f"column {action + 1}"
