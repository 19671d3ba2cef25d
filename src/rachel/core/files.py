"""Atomic file writes: a crash, a signal or a full disk leaves the earlier file intact and no partial file."""

import csv
import io
import json
import os
import re
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, count
from pathlib import Path

from rachel.errors import RachelError

PathLike = str | os.PathLike[str]
_FORMULA = re.compile(r"(?![+-][\d.]*\Z)\s*[=+\-@]|[\t\r]")  # a signed number, or a sign alone, is no formula


@contextmanager
def open_atomic(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path in the directory of `path`. It replaces `path` if the block raises no exception."""
    target = _resolve_target(path)
    with _create_temporary_path(target) as temporary_path:
        yield temporary_path
        with temporary_path.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, temporary_path)
        temporary_path.replace(target)


def write_atomically(path: PathLike, content: bytes | str) -> None:
    try:
        with open_atomic(path) as temporary_path:
            temporary_path.write_bytes(content.encode() if isinstance(content, str) else content)
    except OSError as error:
        raise _create_write_error(path, error) from error


def write_new_file(path: PathLike, write: Callable[[Path], object]) -> Path:
    """Create a file at the first unused name of `path`, `stem-2.suffix`, `stem-3.suffix`, ..., and return that name.

    `write(temporary_path)` writes the content, as `model.save` does. The name is claimed only afterwards, by exclusive
    creation, so concurrent processes never take the same one and a failure leaves no file.
    """
    path = Path(path)
    with _create_temporary_path(path) as temporary_path:
        write(temporary_path)
        for number in count(1):
            candidate = path.with_stem(f"{path.stem}-{number}") if number > 1 else path
            with suppress(FileExistsError):
                candidate.touch(exist_ok=False)
                break
        try:
            temporary_path.replace(candidate)
        finally:
            if temporary_path.exists():
                candidate.unlink()
    return candidate


def check_writable(path: PathLike, *inputs: PathLike) -> None:
    """Raise `RachelError` if `path` cannot be written, or is the same file as one of `inputs`."""
    target = _resolve_target(path)
    for other in map(Path, inputs):
        if target == other.resolve() or (target.exists() and other.exists() and target.samefile(other)):
            raise RachelError(f"Will not write {path}: this command already uses that file. Choose another name.")
    if target.exists() and not os.access(target, os.W_OK):
        raise RachelError(f"Cannot write {path}: the file is read-only.")
    try:
        with _create_temporary_path(target) as temporary_path:
            temporary_path.touch()
    except OSError as error:
        raise _create_write_error(path, error) from error


def escape_spreadsheet_text(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def write_csv(path: PathLike, header: Iterable[str], rows: Iterable[Iterable[object]]) -> None:
    content = io.StringIO()
    csv.writer(content, lineterminator="\n").writerows(
        [escape_spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row]
        for row in chain([header], rows)
    )
    write_atomically(path, content.getvalue())


def to_json(value: object, indent: int | None = None) -> str:
    """Serialize `value` as strict JSON: NaN and infinity become null, and NumPy arrays become lists."""
    text = json.dumps(value, default=lambda item: getattr(item, "tolist", item.__str__)())
    return json.dumps(json.loads(text, parse_constant=lambda _: None), indent=indent)


def _resolve_target(path: PathLike) -> Path:
    target = Path(path).resolve()
    if target.exists() and not target.is_file():
        raise RachelError(f"Cannot write {path}: it is {'a directory' if target.is_dir() else 'not a regular file'}.")
    return target


@contextmanager
def _create_temporary_path(target: Path) -> Iterator[Path]:
    temporary_path = target.with_name(f".{target.name[:50]}.{secrets.token_hex(6)}.part")
    try:
        yield temporary_path
    finally:
        if temporary_path.exists():
            temporary_path.unlink()


def _create_write_error(path: PathLike, error: OSError) -> RachelError:
    cause = error.strerror if Path(path).resolve().parent.is_dir() else "its directory does not exist"
    return RachelError(f"Cannot write {path}: {cause}.")
