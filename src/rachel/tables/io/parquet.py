"""A Parquet file as batches of typed rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.layout import deduplicate_names
from rachel.tables.io.options import LINE, get_batch_size, validate_column_count

_BATCH_BYTES = 50_000_000


class ParquetFile:
    def __init__(self, path: Path, notes: list[str]) -> None:
        self.path = path
        with self._wrap_errors():
            table = pl.scan_parquet(path, glob=False)
            schema = table.collect_schema()
        validate_column_count(len(schema))
        skipped = [name for name, dtype in schema.items() if dtype.is_nested() or dtype == pl.Binary]
        if not (indices := {name: index for index, name in enumerate(schema) if name not in skipped}):
            raise RachelError(f"{path} has no column of numbers, dates or text.")
        if skipped:
            notes.append(f"Skipped the columns {', '.join(skipped)}: they hold lists or bytes.")
        self.names = deduplicate_names(indices)
        columns = (pl.nth(index).alias(name) for index, name in zip(indices.values(), self.names, strict=True))
        self._table = table.select(columns).with_row_index(LINE, 1)

    def iter_batches(self) -> Iterator[pl.DataFrame]:
        with self._wrap_errors():
            for batch in self._table.collect_batches(chunk_size=get_batch_size(len(self.names))):
                # Dictionary encoding stores a long string once, but stripping copies it for every row.
                for part in batch.iter_slices(max(_BATCH_BYTES // _get_max_row_bytes(batch), 1)):
                    yield part.with_columns(pl.col(pl.String).str.strip_chars(), pl.col(LINE).cast(pl.Int64))

    @contextmanager
    def _wrap_errors(self) -> Iterator[None]:
        try:
            yield
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException) as error:
            raise RachelError(f"{self.path} is a damaged Parquet file ({str(error)[:200]}).") from error


def _get_max_row_bytes(batch: pl.DataFrame) -> int:
    """Return an upper bound, at least 1, on the bytes of text in one row."""
    lengths = [cells.str.len_bytes() for cells in batch if cells.dtype == pl.String]
    lengths += [cells.cat.len_bytes() for cells in batch if cells.dtype in (pl.Categorical, pl.Enum)]
    return 1 + sum(int(length.fill_null(0).to_numpy().max(initial=0)) for length in lengths)
