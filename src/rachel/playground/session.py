"""One view's lifetime: transactional commands, undo and redo. A session outlives the page's connections."""

import base64
import logging
from collections import deque
from collections.abc import Mapping
from copy import copy
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from rachel.errors import RachelError
from rachel.playground.view import Frame, View

if TYPE_CHECKING:
    from rachel.playground.user_game import UserGame

VIEW_CLASSES = {"grid": "GridView", "games": "GamesView", "curves": "CurvesView"}
MAX_UPLOAD_BYTES = 20_000_000
_MAX_UNDO_DEPTH = 100


class _Snapshot(NamedTuple):
    label: str
    view: View


class Session:
    """All methods run on the server's single worker thread."""

    def __init__(self, view_name: str, user_game: UserGame | None = None) -> None:
        self.view_name, self.user_game = view_name, user_game
        self.view: View | None = None  # created by the first command
        self.revision = 0  # incremented whenever the frame changes
        self._undo_stack: deque[_Snapshot] = deque(maxlen=_MAX_UNDO_DEPTH)
        self._redo_stack: deque[_Snapshot] = deque()
        self._last_undo_label = ""

    def get_view_class(self) -> type[View]:
        view_class = getattr(import_module(f"rachel.playground.{self.view_name}"), VIEW_CLASSES[self.view_name])
        return view_class.with_user_game(self.user_game) if self.user_game and self.view_name == "games" else view_class

    def execute(self, name: str, arguments: dict[str, Any]) -> str:
        """Run one command, and return its error message, or "". A command that fails changes nothing."""
        self.revision += 1
        try:
            if name == "open":
                return self._open(**arguments)
            if self.view is None:
                self._open({})
            if name == "undo":
                self._restore(self._undo_stack, self._redo_stack)
            elif name == "redo":
                self._restore(self._redo_stack, self._undo_stack)
            else:
                self._run_transaction(name, arguments)
        except Exception as error:
            return self.format_error(error)
        return ""

    def _open(self, settings: Mapping[str, str], is_link: bool = True) -> str:
        """Apply the valid ones among a URL's `settings`, and return the errors of the others.

        An existing view is replaced only if the user followed a link (`is_link`) that has other settings.
        """
        if self.view and not (is_link and settings):
            return ""
        view_class, errors = self.get_view_class(), []
        accepted: dict[str, str] = {}
        for name, value in settings.items():
            try:
                view_class.resolve_settings(accepted | {name: value})
                accepted[name] = value
            except RachelError as error:
                errors.append(str(error))
        resolved = view_class.resolve_settings(accepted)
        if self.view is None or (accepted and resolved != self.view.settings):
            view = view_class(resolved)
            self._commit(view, "opening a link" if self.view and self.view.has_work else "")
        return " ".join(errors[:3])

    def _run_transaction(self, name: str, arguments: dict[str, Any]) -> None:
        assert self.view is not None
        view = copy(self.view)
        view.undo_label = ""
        if not (handler := getattr(view, f"do_{name}", None)):
            raise RachelError(f"The server has no command {name!r}. Reload the page.")
        if name == "upload":
            arguments["content"] = base64.b64decode(arguments["content"])
            if len(arguments["content"]) > MAX_UPLOAD_BYTES:
                raise RachelError(f"The file is larger than the limit of {MAX_UPLOAD_BYTES // 10**6} MB.")
        if name != "set" and (settings := arguments.pop("settings", None)):  # typed, but not yet committed
            view.do_set(settings)
        handler(**arguments)
        # Stepping a setting through several values is one change.
        is_repeat = name == "set" and view.undo_label == self._last_undo_label
        self._commit(view, "" if is_repeat else view.undo_label)
        self._last_undo_label = view.undo_label

    def _commit(self, view: View, undo_label: str) -> None:
        if undo_label and self.view:
            self._undo_stack.append(_Snapshot(undo_label, self.view))
            self._redo_stack.clear()
        self.view, self._last_undo_label = view, ""

    def _restore(self, source: deque[_Snapshot], destination: deque[_Snapshot]) -> None:
        if source and self.view:
            label, view = source.pop()
            destination.append(_Snapshot(label, self.view))
            self.view, self._last_undo_label = view, ""
            view.pause()

    def advance(self) -> str:
        """Advance an active view by one frame, and return the error message if that fails."""
        try:
            if self.view and self.view.is_active and self.view.advance():
                self.revision += 1
                self._last_undo_label = ""
        except Exception as error:
            assert self.view is not None
            self.view.pause()
            self.revision += 1
            return self.format_error(error)
        return ""

    def render(self) -> Frame:
        if self.view is None:
            return {}
        return self.view.render() | {
            "settings": self.view.settings,
            "urlSettings": self.view.get_url_settings(),
            "running": self.view.running,
            "hasAgent": self.view.get_agent() is not None,
            "undo": self._undo_stack[-1].label if self._undo_stack else "",
            "redo": self._redo_stack[-1].label if self._redo_stack else "",
        }

    def serialize_agent(self) -> bytes | None:
        """Return the model file of the view's trained agent, if there is one."""
        from rachel.core.serialization.model_file import to_bytes

        agent = self.view.get_agent() if self.view else None
        return to_bytes(agent) if agent else None

    @staticmethod
    def format_error(error: Exception) -> str:
        """Return the message for the page. An error that no input explains is also logged."""
        if not isinstance(error, RachelError | ValueError | TypeError):
            logging.getLogger("rachel").error("A view of the playground failed: %r", error, exc_info=error)
        return str(error) or type(error).__name__
