"""Loading `path/to/file.py:Name`, always from the sources as they are now."""

import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import FileFinder, ModuleSpec, SourceFileLoader
from importlib.util import module_from_spec
from pathlib import Path
from types import CodeType
from typing import Any

from rachel.core.validation import format_suggestion
from rachel.errors import RachelError

_PREFIX = "rachel_user_"


class _FreshLoader(SourceFileLoader):
    """Ignores bytecode files, which miss an edit made within a second that keeps the file's size."""

    def get_code(self, fullname: str) -> CodeType:
        return self.source_to_code(self.get_data(self.path), self.path)


def split_reference(reference: str) -> tuple[Path, str] | None:
    """Return the file and the name, if `reference` is of the form `file.py:Name`."""
    if reference.endswith(".py"):
        raise RachelError(f"Name the game in the file too, as in {reference}:MyGame.")
    path, _, name = reference.rpartition(":")
    return (Path(path), name) if path.endswith(".py") else None


def load_from_file(path: Path, name: str) -> Any:
    """Execute the file, and return its global `name`."""
    if not path.is_file():
        raise RachelError(f"There is no file {path}.")
    path = path.resolve()
    loader = _FreshLoader(_PREFIX + path.stem, str(path))
    spec = ModuleSpec(loader.name, loader, origin=str(path))
    spec.has_location = True
    module = module_from_spec(spec)
    sys.modules[module.__name__] = module  # dataclasses look their module up
    with _finder.search_first(path.parent):
        try:
            loader.exec_module(module)
        except Exception as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename) == path]
            line = f", line {frames[-1].lineno}" if frames else ""
            raise RachelError(f"Cannot load {path}{line}: {type(error).__name__}: {error}") from error
    if not hasattr(module, name):
        defined = [key for key, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__]
        raise RachelError(f"{path.name} defines no {name!r}. {format_suggestion(name, defined)}")
    return getattr(module, name)


class _UserModuleFinder:
    """Finds the modules beside a game's file, when it loads and when its methods import them later."""

    def __init__(self) -> None:
        self.directory: Path | None = None
        self.loaded_names: list[str] = []

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        directory, package = self.directory, name.partition(".")[0]
        if directory is None or not (
            (directory / f"{package}.py").is_file() or any((directory / package).glob("*.py"))
        ):
            return None
        for location in path or [str(directory)]:
            spec = FileFinder(location, (_FreshLoader, [".py"])).find_spec(name)
            if spec and Path(location).is_relative_to(directory):
                if not spec.origin and not path and self._is_installed(name):
                    return None  # a plain directory does not hide an installed package
                self.loaded_names.append(name)
                return spec
        return None

    def _is_installed(self, name: str) -> bool:
        specs = (finder.find_spec(name, None) for finder in sys.meta_path if finder is not self)
        return any(spec and spec.origin for spec in specs)

    @contextmanager
    def search_first(self, directory: Path) -> Iterator[None]:
        """Unload the previous game's modules, and prefer `directory` to installed packages within the block.

        Afterwards it comes last, so that a user's file cannot replace a module that Rachel imports later.
        """
        self._unload_modules()
        self.directory, others = directory, [finder for finder in sys.meta_path if finder is not self]
        sys.meta_path[:] = [self, *others]
        try:
            yield
        finally:
            sys.meta_path[:] = [*(finder for finder in sys.meta_path if finder is not self), self]
            self._unload_modules()

    def _unload_modules(self) -> None:
        while self.loaded_names:
            sys.modules.pop(self.loaded_names.pop(), None)


_finder = _UserModuleFinder()
