"""The disk cache of compiled code.

Numba's own cache runs stale code after an edit to a callee, a global or a flag, lets two processes take each
other's files, and raises where no directory is writable. Here each specialization has one file, named by a hash
of everything that it depends on. A file that cannot be used is compiled again.
"""

import hashlib
import logging
import os
import re
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import platformdirs

from rachel.core.files import write_atomically
from rachel.core.jit.numba_compat import CompileResult, deserialize_result, get_target_description, serialize_result
from rachel.errors import RachelError

log = logging.getLogger("rachel")
_CHECKSUM_SIZE = 32
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_IMPORT_PATTERN = re.compile(r"^from (rachel[\w.]*) import (\([^)]*|.*)", re.MULTILINE)


def compute_hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:24]


@cache
def hash_module_sources(module_name: str) -> str:
    """Hash the source of a Rachel module and of every Rachel module that it imports, directly or not."""
    sources: dict[str, bytes] = {}
    pending = [module_name]
    while pending:
        name = pending.pop()
        if name not in sources:
            sources[name], imports = _read_module(name)
            pending += imports
    return compute_hash(sorted(item for item in sources.items() if item[1]))


@cache
def _read_module(name: str) -> tuple[bytes, list[str]]:
    """Return the module's source digest and the Rachel names that it imports. Both are empty for a non-module."""
    stem = _PACKAGE_DIRECTORY.joinpath(*name.split(".")[1:])
    path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
    if not path.is_file():
        return b"", []
    source, imports = path.read_bytes(), []
    for package, members in _IMPORT_PATTERN.findall(source.decode()):
        imports.append(package)
        if _PACKAGE_DIRECTORY.joinpath(*package.split(".")[1:]).is_dir():
            imports += [f"{package}.{member}" for member in re.findall(r"\w+", members)]
    return hashlib.sha256(source).digest(), imports if name != "rachel" else []


@cache
def get_cache_directory() -> Path:
    """Return a directory specific to the processor, the compiler's version and its settings."""
    root = os.environ.get("RACHEL_CACHE_DIR") or platformdirs.user_cache_dir("rachel")
    return Path(root) / compute_hash(get_target_description(), sys.version, np.__version__)


@cache
def _log_compilation() -> None:
    log.warning("Compiling for this machine. It takes some seconds, and later runs skip it.")


def read_entry(key: str) -> bytes | None:
    with suppress(OSError):
        content = (get_cache_directory() / compute_hash(key)).read_bytes()
        if hashlib.sha256(content[_CHECKSUM_SIZE:]).digest() == content[:_CHECKSUM_SIZE]:
            return content[_CHECKSUM_SIZE:]
    return None


def write_entry(key: str, payload: bytes) -> None:
    with suppress(OSError, RachelError):  # a read-only or full disk costs only compile time
        get_cache_directory().mkdir(parents=True, exist_ok=True, mode=0o700)
        write_atomically(get_cache_directory() / compute_hash(key), hashlib.sha256(payload).digest() + payload)


def load_compiled(key: str, allocates: bool = False) -> CompileResult | None:
    """`key` must cover the signature and all source code. `allocates` starts Numba's memory runtime."""
    if payload := read_entry(key):
        return deserialize_result(payload, allocates)
    _log_compilation()
    return None


def save_compiled(key: str, result: CompileResult) -> None:
    if payload := serialize_result(result):
        write_entry(key, payload)
