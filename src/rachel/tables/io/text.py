"""The rows of a text file, with detection of its encoding and separator."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import chardet
import polars as pl

from rachel.errors import RachelError
from rachel.tables.io.options import (
    MAX_COLUMNS,
    MAX_LINE_LENGTH,
    ReadOptions,
    Row,
    normalize_name,
    validate_column_count,
)
from rachel.tables.io.regular_csv import parse_regular_csv_chunk

WHITESPACE = " "
_SEPARATORS = "\t", ";", "|", ",", WHITESPACE  # ties go to the one that is rarer within values
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": WHITESPACE, "whitespace": WHITESPACE}
_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "iso8859-2", "koi8-r"),
    *("cp932", "euc-jp", "cp949", "gb18030", "big5"),
)
_CHUNK_SIZE = MAX_LINE_LENGTH * 9 // 10  # characters, and more in a wide table
_SAMPLE_START_BYTES = 4096
_WORD = re.compile(rb"(?:[\x81-\xfe]\d[\x81-\xfe]\d|[@-\xff])++")  # a four-byte GB18030 character contains digits
_MIN_SAMPLE_LINES, _SAMPLE_LINES = 50, 400
_SAMPLE_LENGTH, _MAX_SAMPLE_LENGTH = 200_000, 4 * MAX_LINE_LENGTH


class TextFile:
    def __init__(self, path: Path, options: ReadOptions, known_names: Iterable[str]) -> None:
        self.path, self.encoding = path, options.encoding or _detect_encoding(path)
        self.column_count = 0  # set by the caller once the layout is known
        self.separator = _SEPARATOR_NAMES.get(options.separator or "", options.separator) or ""
        if len(self.separator) > 1:
            raise RachelError(f"--separator is one character, or tab or space, and not {self.separator!r}.")
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))  # exceeding it looks like an open quote
        sample = _take_sample(self._iter_lines())
        self._has_separator_line = bool(sample) and sample[0].strip('"\r\n').lower()[:-1] == "sep="  # as Excel writes
        if not self.separator:
            self.separator = (
                sample[0].strip('"\r\n')[-1] if self._has_separator_line else _detect_separator(sample, known_names)
            )

    def iter_rows(self) -> Iterator[Row | pl.DataFrame]:
        """Yield rows. Once `column_count` is set, a chunk of regular rows is yielded as one frame."""
        chunks, pending, line_count = self._iter_chunks(), deque[str](), 0

        def iter_lines() -> Iterator[str]:
            nonlocal line_count
            while pending or (chunk := next(chunks, "")):  # a quoted value may span chunks
                if not pending:
                    pending.extend(_split_lines(chunk, line_count + 1, self.path))
                line_count += 1
                yield pending.popleft()

        reader = _create_reader(iter_lines(), self.separator)
        for chunk in chunks:
            if (frame := parse_regular_csv_chunk(chunk, self.separator, self.column_count, line_count + 1)) is not None:
                line_count += frame.height
                yield frame
                continue
            pending.extend(_split_lines(chunk, line_count + 1, self.path))
            while pending:
                line = line_count + 1
                try:
                    cells = next(reader)
                    if line_count > line and any(cell.count("\n") > 1 and self._contains_rows(cell) for cell in cells):
                        raise csv.Error
                except csv.Error:
                    raise RachelError(
                        f'{self.path}, line {line}: a quotation mark (") opens a value, and is not closed.'
                    ) from None
                if len(cells) > MAX_COLUMNS + 1:  # a header may start with a comment prefix
                    validate_column_count(len(cells), f"{self.path}, line {line}: it")
                if line > 1 or not self._has_separator_line:
                    yield line, cells

    def _contains_rows(self, cell: str) -> bool:
        """Whether a multi-line value consists of table rows that follow an unmatched quote."""
        counts = {line.count(self.separator) for line in cell.splitlines()[1:-1] if line.strip()}
        return len(counts) == 1 and counts != {0}

    def _iter_lines(self) -> Iterator[str]:
        line_count = 0
        for chunk in self._iter_chunks():
            yield from (lines := _split_lines(chunk, line_count + 1, self.path))
            line_count += len(lines)

    def _get_chunk_size(self) -> int:
        return _CHUNK_SIZE * (1 + self.column_count // 200) if self.column_count else _CHUNK_SIZE // 64

    def _iter_chunks(self) -> Iterator[str]:
        """Yield chunks of entire lines. They are short until `column_count` is set, which enables the fast path."""
        try:
            with self.path.open(encoding=self.encoding, newline="") as file:
                while chunk := file.read(self._get_chunk_size()):
                    yield chunk + file.readline(MAX_LINE_LENGTH)
        except (UnicodeError, LookupError) as error:
            raise RachelError(f"{self.path} is not {self.encoding} text ({error}). Name its --encoding.") from error


def _take_sample[Line: (bytes, str)](lines: Iterator[Line]) -> list[Line]:
    """Return the first lines, up to a limit on their number and their total length."""
    sample, length = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        length += len(line)
        if length > _MAX_SAMPLE_LENGTH or (length > _SAMPLE_LENGTH and len(sample) >= _MIN_SAMPLE_LINES):
            break
    return sample


def _split_lines(chunk: str, first_line: int, path: Path) -> list[str]:
    lines = io.StringIO(chunk, newline="").readlines()
    for number, line in enumerate(lines, first_line):
        if len(line) >= MAX_LINE_LENGTH:
            raise RachelError(f"{path}, line {number}: it is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
        if "\0" in line:
            raise RachelError(f"{path} is a binary file, not a table of text: line {number} has a zero byte.")
    return [line.removeprefix("\ufeff") for line in lines]


def _detect_encoding(path: Path) -> str:
    result = chardet.detect(
        _sample_bytes(path), include_encodings=_ENCODINGS, compat_names=False, empty_input_encoding="ascii"
    )
    if result["encoding"] is None:
        raise RachelError(f"{path} is a binary file, or text in a rare encoding. If it is text, name its --encoding.")
    return result["encoding"]


def _sample_bytes(path: Path) -> bytes:
    """Return the file's distinct non-ASCII words: digits, separators and repetition mislead a language model."""
    with path.open("rb") as file:
        if b"\0" in (start := file.read(_SAMPLE_START_BYTES)):  # such bytes cannot be split into words
            return start
        file.seek(0)
        chunks = iter(lambda: file.read(_CHUNK_SIZE) + file.readline(MAX_LINE_LENGTH), b"")
        lines = (line for chunk in chunks if not chunk.isascii() for line in io.BytesIO(chunk) if not line.isascii())
        words = _WORD.findall(b"".join(_take_sample(lines)))
    return b" ".join(word for word in dict.fromkeys(words) if not word.isascii())


def _create_reader(lines: Iterable[str], separator: str) -> Iterator[list[str]]:
    if separator == WHITESPACE:
        lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def get_modal_column_count(rows: list[list[str]]) -> int:
    """Return the most frequent row length in the second half of `rows`, which holds no title."""
    counts = Counter(len(row) for row in rows[len(rows) // 2 :])
    return max(counts, key=lambda length: (counts[length], sum(len(row) == length for row in rows), length))


def _detect_separator(sample: list[str], known_names: Iterable[str]) -> str:
    """Return the separator that yields the most `known_names`, and then the most rows of equal length."""
    known_keys, scores = {normalize_name(name) for name in known_names}, {}
    for separator in _SEPARATORS:
        try:
            rows = [row for row in _create_reader(sample, separator) if "".join(row).strip()]
        except csv.Error:
            continue
        if not rows:
            continue
        column_count = get_modal_column_count(rows)
        full_rows = [row for row in rows[:50] if len(row) >= column_count]
        match_count = max((len(known_keys & set(map(normalize_name, row))) for row in full_rows), default=0)
        regularity = sum(len(row) == column_count for row in rows) / len(rows)
        # Commas and spaces also occur inside values, so they must score clearly higher than the others.
        penalty = {",": 0.2, WHITESPACE: 0.4}.get(separator, 0.0)
        if separator == WHITESPACE and _is_space_aligned(sample):  # a tab may precede one of the columns
            penalty = -0.01
        scores[separator] = match_count, regularity - penalty if column_count > 1 else -1
    return max(scores, key=lambda separator: scores[separator], default=",")


def _is_space_aligned(lines: list[str]) -> bool:
    """Whether most lines have a tab, and also two numbers that only a run of spaces separates."""
    pattern = re.compile(r"(?:^|\s)[-+]?[\d.]++  ++[-+]?[\d.]++\s")
    return 2 * sum("\t" in line and bool(pattern.search(line)) for line in lines) > len(lines)
