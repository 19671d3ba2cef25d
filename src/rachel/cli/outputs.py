"""Checks that keep a command's output from replacing a file of another kind.

Call `check_output` for each output before any work. Where the user gave no path, call `check_default_output`
before the work, and save with `rachel.core.files.write_new_file` after it:

    if out:
        check_output(out, OutputKind.TABLE_MODEL, inputs=[data], force=force)
    else:
        check_default_output()
    check_output(report, OutputKind.REPORT, inputs=[data, out], force=force)
    ...
    if out:
        model.save(out)
    else:
        out = write_new_file(f"{data.stem}.rachel", model.save)
"""

import json
import re
import tempfile
from collections.abc import Iterable
from enum import Enum
from pathlib import Path

from rachel.core.files import check_writable
from rachel.errors import RachelError


class OutputKind(Enum):
    """What a command writes. The value names it in error messages."""

    AGENT = "an agent"
    TABLE_MODEL = "a table model"
    REPORT = "a report"
    PREDICTIONS = "predictions"
    CLUSTERS = "cluster labels"
    COMPONENTS = "principal components"
    POLICY_TABLE = "a policy table"
    ONNX = "an ONNX model"
    SWEEP_RESULTS = "sweep results"


_CSV_SUFFIXES = (".csv", ".txt", "")
_SUFFIXES = {
    OutputKind.REPORT: (".html", ".htm"),
    OutputKind.PREDICTIONS: _CSV_SUFFIXES,
    OutputKind.CLUSTERS: _CSV_SUFFIXES,
    OutputKind.COMPONENTS: _CSV_SUFFIXES,
    OutputKind.POLICY_TABLE: (".csv", ".json"),
    OutputKind.ONNX: (".onnx",),
    OutputKind.SWEEP_RESULTS: (".csv", ".json"),
}
# A model file may have any suffix but that of another format.
_FOREIGN_SUFFIX = re.compile(
    r"\.([ct]sv|txt|dat|data|tab|md|log|xls[xmb]?|ods|parquet|pq|feather|arrow|jsonl?|ya?ml|toml|xml|html?|pdf|docx?"
    r"|png|jpe?g|svg|py|ipynb|onnx|pkl|pickle|joblib|pth?|np[yz]|h5|hdf5|keras|mat|db|sqlite3?|zip|gz|bz2|xz|zst|tar)"
)
# Each pattern matches the start of a file that Rachel wrote, in this release or an earlier one.
_SIGNATURES = {
    OutputKind.REPORT: rb"<!doctype html>\n<html lang=\"en\">.*\n<meta [^>]*default-src 'none'; img-src data:; style-",
    OutputKind.PREDICTIONS: (
        rb'prediction(,probability_[^,\n]*|,"probability_(?:[^"]|"")*")*(\r?\n|(,lower,upper)?,line(,|\r?\n))'
    ),
    OutputKind.CLUSTERS: rb"cluster(\r?\n\d*\r?\n|,line(,|\r?\n))",
    OutputKind.COMPONENTS: rb"component_1(,component_\d+)*(\r?\n|,line(,|\r?\n))",
    OutputKind.POLICY_TABLE: (
        rb"(observation(_\d+)?,)+action(,value|(,q_\d+)+)\n"
        rb"|player,(observation(_\d+)?,)+probability_0(,probability_\d+)*\n"
        rb'|\[\{"player": \d+, "observation(_0)?": .*?"probability_0": '
        rb'|\[\{("observation(_\d+)?": [^,]+, )+"action": (\[[^]]*\]|[^,]+), "(value|q_0)": '
    ),
    OutputKind.ONNX: rb"(?s)\x08.\x12\x06rachel\x1a",  # ir_version, then producer_name
    OutputKind.SWEEP_RESULTS: (
        rb"(.*,)?seed,mean_return,mean_length,capped,steps,error,run\n"
        rb"|rank,(.*,)?seeds,return,return_low,return_high,length,"
        rb'|\{\n "agent": "[^"]*",\n "ranking": '
    ),
}
_SWEEP_OUTPUTS = {
    "best.rachel": OutputKind.AGENT,
    "report.html": OutputKind.REPORT,
    "runs.csv": OutputKind.SWEEP_RESULTS,
    "ranking.csv": OutputKind.SWEEP_RESULTS,
    "sweep.json": OutputKind.SWEEP_RESULTS,
}
_SIGNATURE_BYTES = 2**20
_MAX_HEADER_BYTES = 100_000_000  # the limit of safetensors


def check_output(
    path: Path | None, kind: OutputKind, *, inputs: Iterable[Path | None] = (), force: bool = False
) -> None:
    """Raise `RachelError` unless a command may write an output of `kind` to `path`. None is skipped everywhere.

    The suffix must suit `kind`. `path` must be writable, and none of `inputs`: the files that the command reads, and
    its other outputs. `force` overrides neither rule. An existing file must be empty or an earlier output of `kind`,
    judged by its content, unless `force` is set.
    """
    if path is None:
        return
    check_writable(path, *filter(None, inputs))
    suffix, suffixes = path.suffix.lower(), _SUFFIXES.get(kind)
    if suffix not in suffixes if suffixes else _FOREIGN_SUFFIX.fullmatch(suffix):
        expected = " or ".join(filter(None, suffixes or [".rachel"]))
        raise RachelError(f"Cannot write {kind.value} to {path}: use a file name that ends in {expected}.")
    if not force and path.exists() and path.stat().st_size and (existing := detect_output_kind(path)) is not kind:
        content = f"holds {existing.value}, not {kind.value}" if existing else f"is not {kind.value} written by Rachel"
        raise RachelError(f"Will not replace {path}: it {content}. Choose another name, or add --force.")


def check_sweep_directory(directory: Path, force: bool) -> None:
    """Apply `check_output` to each file that a sweep writes in `directory`."""
    if directory.is_dir():
        for name, kind in _SWEEP_OUTPUTS.items():
            check_output(directory / name, kind, force=force)
    elif directory.exists() or _FOREIGN_SUFFIX.fullmatch(directory.suffix.lower()):
        raise RachelError(f"A sweep writes a directory, but --out {directory} names a file.")


def check_default_output() -> None:
    """Raise `RachelError` unless a new file can be created in the working directory."""
    try:
        tempfile.TemporaryFile(dir=".").close()
    except OSError as error:
        raise RachelError(f"Cannot create a file in the working directory: {error.strerror}. Use --out.") from error


def detect_output_kind(path: Path) -> OutputKind | None:
    """Return the kind of Rachel output that the file at `path` holds, or None if it is any other file."""
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES)
        header_size = int.from_bytes(head[:8], "little")
        if header_size <= _MAX_HEADER_BYTES and head[8:9] == b"{":
            file.seek(8)
            return _detect_model_kind(file.read(header_size))
    return next((kind for kind, signature in _SIGNATURES.items() if re.match(signature, head)), None)


def _detect_model_kind(header: bytes) -> OutputKind | None:
    """Classify a safetensors header, whose metadata holds a 64-digit checksum and then the model's JSON document."""
    try:
        document = json.loads(json.loads(header)["__metadata__"]["rachel"][64:])
        if document["kind"].startswith("Table"):
            return OutputKind.TABLE_MODEL
        return OutputKind.AGENT if "spaces" in document["state"] else None
    except ValueError, LookupError, TypeError, AttributeError, RecursionError:
        return None
