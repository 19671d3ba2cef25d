"""Converting a game's scene, text or observation to the JSON parts that the page draws."""

import dataclasses
import enum
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from rachel.games.scene import Board, Cell, Hand

type Part = dict[str, Any]

_MIN_INDEXED_FLAGS = 4  # a list of at least this many booleans is printed as the indices of the true ones


def encode_scene(scene: object) -> list[Part]:
    """Convert the result of `get_scene`. A single board, hand or string need not be in a list."""
    return [_encode_part(part) for part in (scene if isinstance(scene, list | tuple) else [scene])]


def _encode_part(part: object) -> Part:
    match part:
        case str():
            return {"type": "text", "text": part}
        case Hand():
            return {"type": "hand", "title": str(part.title), "cells": [*map(_encode_cell, part.cards)]}
        case Board():
            rows = [list(row) for row in part.rows]
            column_count = max(map(len, rows), default=0)
            cells = [_encode_cell(cell) for row in rows for cell in row + [None] * (column_count - len(row))]
            layout = {"shape": part.shape, "columnCount": max(column_count, 1)}
            return {"type": "board", "title": str(part.title), "cells": cells} | layout
    raise TypeError(f"get_scene must return a list of Board, Hand and str, but it has a {type(part).__name__}")


def _encode_cell(value: object) -> Part | None:
    if value is None:
        return None
    cell = value if isinstance(value, Cell) else Cell(value)
    return {
        "text": format_value(cell.text),
        "action": None if cell.action is None else int(cell.action),
        "color": cell.color,
        "highlight": bool(cell.highlight),
        "label": str(cell.label),
    }


def mark_changed_cells(parts: list[Part], previous_parts: list[Part]) -> None:
    """Set "changed" on each board cell whose text or color differs from that in `previous_parts`."""
    boards = ([part["cells"] for part in each if part["type"] == "board"] for each in (parts, previous_parts))
    for cells, previous_cells in zip(*boards, strict=False):
        for cell, previous in zip(cells, previous_cells, strict=False):
            if cell and previous:
                cell["changed"] = (cell["text"], cell["color"]) != (previous["text"], previous["color"])


def encode_text(text: object, title: str = "") -> Part:
    """Convert the result of `show`, whose spacing is preserved."""
    return {"type": "preformatted", "title": title, "text": str(text)}


def encode_fields(value: object, title: str) -> Part:
    """Convert an observation or a state to a table, with a row for each field."""
    rows = [[str(name), _format_field(item)] for name, item in (_get_fields(value) or {"": value}).items()]
    return {"type": "fields", "title": title, "rows": rows}


def _format_field(value: object) -> str:
    items = value.tolist() if isinstance(value, np.ndarray) else value
    if not isinstance(items, list | tuple | deque):
        return format_value(items) or "none"
    if not items:
        return "none"
    if len(items) >= _MIN_INDEXED_FLAGS and all(isinstance(item, bool | np.bool_) for item in items):
        indices = ", ".join(map(str, np.flatnonzero(items)))
        return f"true at {indices} (of {len(items)})" if indices else "all false"
    if all(isinstance(item, list | tuple | deque) for item in items):
        return "\n".join(map(_format_field, items))
    return ", ".join(map(format_value, items))


def format_value(value: object) -> str:
    """Like `str`, but with enum members by name, and containers and dataclasses without their class names."""
    if isinstance(value, enum.Enum):
        return str(value.name)
    if isinstance(value, float | np.floating):
        return f"{value:.6g}"
    if isinstance(value, np.ndarray):
        return format_value(value.tolist())
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{format_value(key)}: {format_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple | deque | set | frozenset):
        return f"[{', '.join(map(format_value, value))}]"
    if type(value).__str__ is object.__str__ and (fields := _get_fields(value)):
        return f"({' '.join(map(format_value, fields.values()))})"
    return str(value)


def _get_fields(value: object) -> Mapping[Any, object]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple):
        return dict(zip(getattr(value, "_fields", ()), value, strict=False))
    return {} if isinstance(value, enum.Enum) else getattr(value, "__dict__", {})
