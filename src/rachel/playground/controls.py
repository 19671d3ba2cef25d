"""Declarations of a view's settings, and parsing of their values."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from rachel.core.validation import validate_choice, validate_float, validate_int
from rachel.errors import RachelError

type Settings = dict[str, Any]


@dataclass(frozen=True)
class Control:
    """One setting. Its type is that of `default`. For text without `choices`, `high` is the maximum length."""

    name: str
    label: str
    default: bool | int | float | str
    low: float = 0
    high: float = 0
    step: float = 1
    choices: Mapping[str, str] = field(default_factory=dict)  # value -> label
    group: str = ""  # the menu heading. Without one, the setting appears only in the URL
    when: Mapping[str, Sequence[str]] = field(default_factory=dict)  # other settings' values for which it applies

    def applies_to(self, settings: Settings) -> bool:
        return all(settings[name] in values for name, values in self.when.items())

    def to_dict(self) -> dict[str, Any]:
        # Choices are pairs, because JavaScript reorders an object's numeric keys.
        return asdict(self) | {"choices": list(self.choices.items())}

    def parse(self, value: object) -> bool | int | float | str:
        """Convert a JSON value, or text from an input or a URL, to the setting's type, and validate it."""
        text = str(value)
        if self.choices:
            validate_choice(self.label, text, self.choices)
            return text
        if isinstance(self.default, str):
            if len(text) > self.high:
                raise RachelError(f"{self.label} must be text of at most {self.high:,.0f} characters.")
            return text
        if isinstance(self.default, bool):
            if text.lower() not in ("true", "false"):
                raise RachelError(f"{self.label} must be true or false, not {text[:40]!r}.")
            return text.lower() == "true"
        try:
            number = float(text.replace("−", "-"))
        except ValueError:
            raise RachelError(f"{self.label} must be a number" + (f", not {text[:40]!r}." if text else ".")) from None
        if isinstance(self.default, int):
            validate_int(self.label, int(number) if number.is_integer() else number, int(self.low), int(self.high))
            return int(number)
        validate_float(self.label, number, self.low, self.high)
        return number
