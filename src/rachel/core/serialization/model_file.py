"""The model file: safetensors arrays and one JSON document. See docs/model-file.md.

A model converts itself to data with `_to_state`, and back with `_from_state`. Loading runs no code from the
file: the class comes from `_MODEL_MODULES`, and validates every shape before a kernel uses it.
"""

import hashlib
import json
import math
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import DTypeLike, NDArray

import rachel
from rachel.core.files import PathLike, write_atomically
from rachel.core.serialization.migrations import FORMAT_VERSION, migrate_state
from rachel.core.serialization.migrations.estimators import ESTIMATOR_TYPES
from rachel.errors import ModelFileError, RachelError

_MAX_LABEL_CHARACTERS = 50_000_000  # in an array, where each label is padded to the longest
_AGENTS = ("NeuralQ", "QLearning", "DynaQ", "PPO", "CFR", "AlphaZero")

_MODEL_MODULES = dict.fromkeys(_AGENTS + ESTIMATOR_TYPES, "rachel") | {
    "TableModel": "rachel.tables.automl.model",
    "Equilibrium": "rachel.rl.solvers.equilibrium",
}
_STATE_ERRORS = ValueError, TypeError, LookupError, AttributeError, ArithmeticError, AssertionError, RecursionError

Arrays = dict[str, NDArray[Any]]


def save(model: Any, path: PathLike, **extra: Any) -> None:
    write_atomically(path, to_bytes(model, **extra))


def to_bytes(model: Any, **extra: Any) -> bytes:
    """Return the file's content. `extra` is added to the model's state."""
    arrays: Arrays = {}
    state = _encode_value(model._to_state() | extra, arrays)
    header = {"format": FORMAT_VERSION, "release": rachel.__version__, "kind": _get_model_type(model)}
    document = json.dumps(header | {"state": state}, allow_nan=False)
    # One key only: safetensors writes several in any order, and equal models should be equal files.
    try:
        return safetensors.numpy.save(arrays, {"rachel": _compute_checksum(document, arrays) + document})
    except safetensors.SafetensorError as error:  # for example, a header of more than 100 MB
        raise RachelError(f"A model file cannot hold this model: {error}") from error


def load(path: PathLike) -> Any:
    """Load an agent, an estimator or a model made by `rachel fit`."""
    return from_bytes(_read_file(path), str(path))


def load_as[Model](
    path: PathLike, model_type: str, description: str, restore: Callable[[dict[str, Any]], Model]
) -> Model:
    """Return `restore(state)` for a file of `model_type`, without importing that type's class.

    `description` names the type in the error for a file of another type.
    """

    def restore_expected_type(actual_type: str, state: dict[str, Any]) -> Model:
        if actual_type != model_type:
            raise ModelFileError(f"{path} holds a {actual_type}, not {description}.")
        return restore(state)

    return from_bytes(_read_file(path), str(path), restore_expected_type)


def _read_file(path: PathLike) -> bytes:
    if not Path(path).is_file():
        raise ModelFileError(f"There is no model file {path}.")
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise ModelFileError(f"Cannot read {path}: {error}") from error


def reduce_model(model: Any) -> tuple[Any, ...]:
    """Implement `__reduce__` for a fitted model: the pickle holds its model file, which every later release opens."""
    return rachel._unpickle_model, (to_bytes(model),)


def from_bytes(file_content: bytes, path: str, restore: Callable[[str, dict[str, Any]], object] | None = None) -> Any:
    """Rebuild a model from a model file's content. `path` names it in error messages."""
    document, arrays = _read_document(file_content, path)
    try:
        content = json.loads(document)
        if content["format"] > FORMAT_VERSION:
            raise ModelFileError(
                f"{path} is from a newer release of Rachel (file format {content['format']}; this release "
                f"reads up to {FORMAT_VERSION}). Upgrade Rachel to open it."
            )
        version, model_type = content["format"], content["kind"]
        state = migrate_state(version, model_type, _decode_value(content["state"], arrays, version))
        return (restore or _restore_model)(model_type, state)
    except ModelFileError:
        raise
    except _STATE_ERRORS as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelFileError(f"{path} is damaged: its contents are inconsistent ({cause})") from error


def validate_array(value: Any, name: str, shape: tuple[int | None, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return `value` if it is an array of this `shape` and `dtype`. None in `shape` matches any length."""
    is_valid = isinstance(value, np.ndarray) and value.dtype == dtype and value.ndim == len(shape)
    if not is_valid or any(expected not in (None, actual) for expected, actual in zip(shape, value.shape, strict=True)):
        raise ValueError(f"{name} should be {np.dtype(dtype)} of shape {shape}")
    return value


def restore_arrays(targets: Arrays, stored: Arrays) -> None:
    """Copy each array of `stored` into the array of `targets` that has the same name and shape."""
    for name, target in targets.items():
        target[...] = validate_array(stored[name], name, target.shape, target.dtype)


def _read_document(content: bytes, path: str) -> tuple[str, Arrays]:
    try:
        arrays = safetensors.numpy.load(content)
    except (safetensors.SafetensorError, TypeError, AttributeError, KeyError) as error:
        raise ModelFileError(f"{path} is damaged, truncated, or not a model file ({error}).") from error
    header = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
    text = (header.get("__metadata__") or {}).get("rachel")
    if text is None:
        raise ModelFileError(f"{path} is a safetensors file, but not one of Rachel's models.")
    checksum, document = text[:64], text[64:]
    if checksum != _compute_checksum(document, arrays):
        raise ModelFileError(f"{path} is damaged: it was altered after saving, so its checksum is wrong.")
    return document, arrays


def _compute_checksum(document: str, arrays: Arrays) -> str:
    hasher = hashlib.sha256(document.encode())
    for name, array in sorted(arrays.items()):
        hasher.update(f"{name} {array.dtype.name} {array.shape}".encode())
        hasher.update(array.reshape(-1).view(np.uint8).data)
    return hasher.hexdigest()


def _get_model_type(model: Any) -> str:
    return next(cls.__name__ for cls in type(model).__mro__ if cls.__name__ in _MODEL_MODULES)


def _restore_model(model_type: str, state: dict[str, Any]) -> Any:
    if model_type not in _MODEL_MODULES:
        raise ValueError(f"unknown model type {model_type!r}")
    return getattr(import_module(_MODEL_MODULES[model_type]), model_type)._from_state(state)


def _encode_value(value: Any, arrays: Arrays) -> Any:
    """Return `value` as JSON data. A type that JSON lacks becomes an object with one key that starts with `$`."""
    if isinstance(value, np.ndarray):
        if value.dtype.kind == "U" and value.nbytes > 4 * _MAX_LABEL_CHARACTERS:
            raise RachelError(f"A model file holds labels of at most {_MAX_LABEL_CHARACTERS:,} characters in all.")
        if value.dtype.kind in "OU":
            return {"$labels": [value.dtype.kind, _encode_value(value.tolist(), arrays)]}
        if value.dtype.kind not in "biuf" or value.dtype.itemsize > 8:
            raise RachelError(f"A model file cannot hold values of type {value.dtype}.")
        arrays[str(len(arrays))] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return {"$array": str(len(arrays) - 1)}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list):
        return [_encode_value(item, arrays) for item in value]
    if isinstance(value, tuple):
        return {"$tuple": _encode_value(list(value), arrays)}
    if isinstance(value, dict):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: _encode_value(item, arrays) for key, item in value.items()}
        return {"$pairs": _encode_value([list(pair) for pair in value.items()], arrays)}
    if hasattr(value, "_to_state"):
        return {"$model": [_get_model_type(value), _encode_value(value._to_state(), arrays)]}
    raise RachelError(f"A model file holds data only, and cannot hold {value!r}.")


def _decode_value(value: Any, arrays: Arrays, version: int) -> Any:
    match value:
        case {"$array": name}:
            return arrays.pop(name)  # each array is used once, which bounds the memory that a small file can request
        case {"$labels": [dtype_kind, labels]}:
            values = np.array(_decode_value(labels, arrays, version), dtype=object)
            if dtype_kind != "O" and values.size * max(map(len, values.flat), default=0) > _MAX_LABEL_CHARACTERS:
                raise ValueError("its labels are too long")
            return values if dtype_kind == "O" else values.astype(str)
        case {"$float": text}:
            return float(text)
        case {"$tuple": items}:
            return tuple(_decode_value(items, arrays, version))
        case {"$pairs": pairs}:
            return dict(_decode_value(pairs, arrays, version))
        case {"$model": [model_type, state]}:
            return _restore_model(model_type, migrate_state(version, model_type, _decode_value(state, arrays, version)))
        case dict():
            return {key: _decode_value(item, arrays, version) for key, item in value.items()}
        case list():
            return [_decode_value(item, arrays, version) for item in value]
    return value
