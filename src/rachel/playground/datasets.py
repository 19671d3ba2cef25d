"""The Curves tab's data: generated sets of points, and columns of an uploaded table."""

import re
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import polars as pl

from rachel.core.jit import Array
from rachel.errors import RachelError
from rachel.tables.io.options import ReadOptions
from rachel.tables.schema.columns import CATEGORY, DATE, IGNORED, NUMBER
from rachel.tables.schema.table import read_table

NAMES = {
    "sine": "Sine",
    "rents": "Rents",
    "xor": "XOR",
    "spirals": "Spirals",
    "blobs": "Blobs",
    "empty": "Empty",
    "file": "Your file",
}
DEFAULT_TASKS = {"sine": "curve", "rents": "curve", "xor": "boundary", "spirals": "boundary", "blobs": "clusters"}
MAX_CLASSES = 6
MAX_FILE_ROWS = 1000
_COMMAND_LINE_FLAG = re.compile(r"(?<![\w'\"-])--[a-z]")


@dataclass(frozen=True)
class Dataset:
    points: Array  # (n, 3): x, y and the class index
    axis_labels: tuple[str, str] = ("x", "y")
    class_names: tuple[str, ...] = ("class 1", "class 2", "class 3")
    messages: list[str] = field(default_factory=list)


def generate_dataset(name: str, seed: int) -> Dataset:
    rng = np.random.default_rng(seed)
    match name:
        case "rents":
            areas, rents = [40, 65, 80, 81, 100, 120], [500, 620, 855, 910, 1100, 1250]
            return Dataset(np.column_stack([areas, rents, np.zeros(6)]), ("area (m²)", "rent"))
        case "sine":
            x = rng.uniform(-4, 4, 40)
            points, labels = np.column_stack([x, np.sin(x) + rng.normal(0, 0.15, 40)]), np.zeros(40)
        case "xor":
            points = rng.uniform(0.08, 1, (160, 2)) * rng.choice([-1, 1], (160, 2))
            labels = (points.prod(axis=1) < 0).astype(float)
        case "spirals":
            radius, labels = np.sqrt(rng.uniform(0.02, 1, 300)), rng.integers(2, size=300).astype(float)
            angle = 9 * radius + np.pi * labels
            points = radius[:, None] * np.c_[np.cos(angle), np.sin(angle)] + rng.normal(0, 0.025, (300, 2))
        case "blobs":
            blobs = rng.integers(3, size=150)
            points = np.array([[-2.2, -1.2], [0.2, 1.0], [2.6, 0.6]])[blobs] + rng.normal(0, 0.55, (150, 2))
            labels = blobs.astype(float)
        case _:
            return Dataset(np.zeros((0, 3)))
    return Dataset(np.column_stack([points, labels]))


class UploadedTable:
    """A table's plottable columns: `numbers` for the axes, and `labels` for the class."""

    def __init__(self, name: str, content: bytes) -> None:
        self.numbers: dict[str, pl.Series] = {}
        self.labels: dict[str, pl.Series] = {}
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory) / "upload"
            path.write_bytes(content)
            try:
                self._read(path)
            except RachelError as error:
                message = str(error).replace(str(path), name)
                if _COMMAND_LINE_FLAG.search(message):
                    advice = "Save one table as a UTF-8 CSV, with numbers like 1234.5 and dates like 2020-12-31."
                    message = f"{_remove_flag_advice(message)} {advice}"
                raise RachelError(message) from error
        if not self.numbers:
            raise RachelError(f"{name} has no column of numbers.")
        if len(self.numbers) == 1:
            [(column_name, values)] = self.numbers.items()
            row_numbers = pl.int_range(1, len(values) + 1, eager=True).cast(pl.Float64)
            self.numbers = {"row" if column_name != "row" else "row number": row_numbers} | self.numbers

    def _read(self, path: Path) -> None:
        options = ReadOptions(skip_broken=True)
        table = read_table(path, options)
        # A column that is useless as a model's input, such as x = 1, 2, 3, can still be an axis.
        ignored = [column.name for column in table.columns if column.kind == IGNORED]
        texts = read_table(path, options, kinds=dict.fromkeys(ignored, CATEGORY)).values if ignored else table.values
        self.messages = [_remove_flag_advice(note).replace(str(path), "the file") for note in table.notes]
        for column in table.columns:
            values = (texts if column.kind == IGNORED else table.values)[column.name]
            if column.kind == IGNORED:
                numbers = values.cast(pl.Float64, strict=False)
                if numbers.null_count() == values.null_count() < len(values) and numbers.is_finite().all():
                    self.numbers[column.name] = numbers
            elif column.kind == NUMBER:
                self.numbers[column.name] = values
            elif column.kind == DATE:
                self.numbers[f"{column.name} (days from the first)"] = values - values.min()
            if column.kind != DATE and 1 < values.drop_nulls().n_unique() <= MAX_CLASSES:
                self.labels[column.name] = values

    def select_columns(self, x: str, y: str, label: str) -> Dataset:
        """Return the complete rows, shuffled and limited to `MAX_FILE_ROWS`. `label` is "" for no classes."""
        if x not in self.numbers or y not in self.numbers or (label and label not in self.labels):
            raise RachelError("The file has no such column.")
        frame = pl.DataFrame({"x": self.numbers[x], "y": self.numbers[y]})
        rows = frame.with_columns(label=self.labels[label] if label else pl.lit(0)).drop_nulls()
        points = rows.select("x", "y", pl.col("label").rank("dense") - 1).to_numpy().astype(float)
        messages = list(self.messages)
        if rows.height < frame.height:
            messages.append(f"Rows left out for a missing value: {frame.height - rows.height:,}.")
        if rows.height > MAX_FILE_ROWS:
            messages.append(f"A random {MAX_FILE_ROWS:,} of the {rows.height:,} rows are shown and fitted.")
        names = tuple(f"{name:g}" if isinstance(name, float) else str(name) for name in rows["label"].unique().sort())
        points = np.random.default_rng(0).permutation(points)[:MAX_FILE_ROWS]
        return Dataset(points, (x, y), names if label and names else Dataset.class_names, messages)


def _remove_flag_advice(message: str) -> str:
    """Remove the sentences that name a command-line flag, since the page has none."""
    sentences = re.split(r"(?<=\S\.)\s+(?=[A-Z-])", message)
    return " ".join(sentence for sentence in sentences if not _COMMAND_LINE_FLAG.search(sentence))
