"""Shortening users' names for plots, without making different names equal."""

from collections import Counter
from collections.abc import Iterable
from itertools import takewhile


def shorten_label(text: object, max_length: int) -> str:
    """Return `text` on one line, with its middle replaced by an ellipsis if it is longer than `max_length`."""
    label = "".join(filter(str.isprintable, " ".join(str(text).split())))  # SVG forbids control characters
    if len(label) <= max_length:
        return label
    tail_length = (max_length - 1) // 2
    return f"{label[: max_length - 1 - tail_length]}…{label[-tail_length:]}"


def _measure_common_prefix(names: list[str]) -> int:
    return len(list(takewhile(lambda characters: len(set(characters)) == 1, zip(*names, strict=False))))


def shorten_labels(texts: Iterable[object], max_length: int) -> list[str]:
    """Shorten each text. Labels that would be equal show where their texts differ, or else are numbered."""
    names = list(map(str, texts))
    labels = [shorten_label(name, max_length) for name in names]
    head_length = max_length // 4
    for duplicate in [label for label, count in Counter(labels).items() if count > 1]:
        indices = [index for index, label in enumerate(labels) if label == duplicate]
        start = _measure_common_prefix([names[index] for index in indices]) - head_length
        for index in indices:
            name = names[index]
            name = f"{name[:head_length]}…{name[start:]}" if start > head_length else name
            labels[index] = shorten_label(name if len(name) <= max_length else f"{name[: max_length - 1]}…", max_length)
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} #{index + 1}" for index, label in enumerate(labels)]
