"""The base class of the playground's tabs."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from rachel.core.validation import validate_choice
from rachel.errors import RachelError
from rachel.playground.controls import Control, Settings

if TYPE_CHECKING:
    from rachel.rl.agents.base import Agent

FRAME_SECONDS = 1 / 30
type Frame = dict[str, Any]


class View:
    """The state of one tab. Each method `do_NAME` handles the page's command NAME.

    `Session` runs a command on a shallow copy of the view, and keeps the original for rollback and undo. So a
    command assigns new objects to attributes, and mutates a shared object only after all its validation.
    A command that discards work sets `undo_label`.
    """

    controls: ClassVar[list[Control]]
    running = False
    undo_label = ""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    @classmethod
    def get_dependent_defaults(cls, settings: Settings) -> Settings:
        """Return the defaults that depend on other `settings`, such as each agent's own epsilon."""
        return {}

    @classmethod
    def resolve_settings(cls, requested: Mapping[str, object], current: Settings | None = None) -> Settings:
        """Return `current` (by default, the defaults) updated with `requested`, or raise if the result is invalid."""
        controls = {control.name: control for control in cls.controls}
        for name in requested:
            validate_choice("setting", name, controls)
        parsed = {name: controls[name].parse(value) for name, value in requested.items()}
        settings = (current or {control.name: control.default for control in cls.controls}) | parsed
        defaults = cls.get_dependent_defaults(settings)
        if current is None or defaults != cls.get_dependent_defaults(current):
            settings |= defaults | parsed
        cls.validate_settings(settings)
        return settings

    @classmethod
    def validate_settings(cls, settings: Settings) -> None:
        """Raise `RachelError` for an invalid value that `Control.parse` cannot detect."""

    def get_url_settings(self) -> Settings:
        """Return the seed, and the settings that differ from their defaults."""
        defaults = {control.name: control.default for control in self.controls}
        defaults |= self.get_dependent_defaults(self.settings)
        return {name: value for name, value in self.settings.items() if value != defaults[name] or name == "seed"}

    def do_set(self, settings: Mapping[str, object]) -> None:
        previous, self.settings = self.settings, self.resolve_settings(settings, self.settings)
        if changed := {name for name in previous if previous[name] != self.settings[name]}:
            self.apply_settings(changed)
            if self.undo_label:
                self.undo_label = "changing " + next(c.label for c in self.controls if c.name in changed & {*settings})

    def do_toggle(self) -> None:
        self.running = not self.running

    def do_upload(self, name: str, content: bytes) -> None:
        raise RachelError("This tab opens no files.")

    def apply_settings(self, changed: set[str]) -> None:
        """Update the state after the settings named in `changed` have received new, valid values."""
        raise NotImplementedError

    @property
    def is_active(self) -> bool:
        """Whether `advance` has work to do."""
        return self.running

    @property
    def has_work(self) -> bool:
        """Whether the view holds anything that its settings cannot reproduce immediately."""
        raise NotImplementedError

    def pause(self) -> None:
        self.running = False

    def advance(self) -> bool:
        """Compute for at most about `FRAME_SECONDS`, and return whether the frame changed."""
        raise NotImplementedError

    def render(self) -> Frame:
        raise NotImplementedError

    def get_agent(self) -> Agent | None:
        """Return the trained agent to download, if there is one."""
        return None


class Curve:
    """Points of a learning curve, at geometrically spaced x, so that a long run keeps its start in full detail."""

    def __init__(self) -> None:
        self.points: list[tuple[float, float]] = []

    def add(self, x: float, y: float) -> None:
        """Append a point. It replaces the last one if that is within 2% of its predecessor's x."""
        if not math.isfinite(y):
            return
        if len(self.points) > 1 and self.points[-1][0] < 1.02 * self.points[-2][0]:
            self.points.pop()
        self.points.append((float(x), float(y)))
