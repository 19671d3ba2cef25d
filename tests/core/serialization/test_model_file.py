import copy
import json
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import safetensors.numpy

import rachel
from rachel.core.serialization import model_file
from rachel.errors import ModelFileError
from rachel.rl.envs.factory import make_from_spec
from rachel.tables.automl.model import TableModel
from rachel.tables.automl.streaming import predict_file

SAMPLES = Path(__file__).with_name("format_1")


def forge_file(path, change):
    """Return the file's content after `change(document, arrays)`, with a valid checksum."""
    document, arrays = model_file._read_document(path.read_bytes(), str(path))
    change(content := json.loads(document), arrays)
    document = json.dumps(content)
    return safetensors.numpy.save(arrays, {"rachel": model_file._compute_checksum(document, arrays) + document})


@pytest.mark.parametrize("name", sorted(json.loads((SAMPLES / "answers.json").read_text())))
def test_format_1_file_gives_same_outputs(name, tmp_path):
    inputs, expected = json.loads((SAMPLES / "answers.json").read_text())[name]
    model = rachel.load(SAMPLES / f"{name}.rachel")
    assert run_inference(model, inputs, tmp_path) == pytest.approx(expected, rel=1e-4, abs=1e-6)
    if name == "checkpoint":
        assert model.resume(make_from_spec(model.env_spec)).steps == 400


@pytest.mark.parametrize("version", [2, 3])
def test_ensemble_file_gives_same_outputs(version, tmp_path):
    directory = SAMPLES.with_name(f"format_{version}")
    inputs, expected = json.loads((directory / "answers.json").read_text())["TableModel"]
    model = rachel.load(directory / "TableModel.rachel")
    assert len(model.fitted_.predictor.members) > 1
    model.save(tmp_path / "saved")
    for loaded in model, rachel.load(tmp_path / "saved"):
        assert run_inference(loaded, inputs, tmp_path) == pytest.approx(expected, rel=1e-4)


def test_format_1_table_model_round_trip(tmp_path):
    inputs, expected = json.loads((SAMPLES / "answers.json").read_text())["TableModel"]
    rachel.load(SAMPLES / "TableModel.rachel").save(tmp_path / "model")
    assert run_inference(rachel.load(tmp_path / "model"), inputs, tmp_path) == pytest.approx(
        expected, rel=1e-4, abs=1e-6
    )


@pytest.mark.parametrize(
    ("path", "value"),
    [("position.chunk_left", 10**9), ("position.round", -1), ("selector.steps", "x"), ("position.elapsed", None)],
)
def test_invalid_checkpoint_is_rejected(path, value, tmp_path):
    section, name = path.split(".")
    forged = forge_file(
        SAMPLES / "checkpoint.rachel", lambda file, _: file["state"]["run"][section].update({name: value})
    )
    (tmp_path / "model").write_bytes(forged)
    with pytest.raises(rachel.RachelError, match=r"damaged|steps of tests"):
        (model := rachel.load(tmp_path / "model")).resume(make_from_spec(model.env_spec))


def run_inference(model, inputs, directory):
    if isinstance(model, TableModel):
        (directory / "rows.csv").write_text(inputs)
        predict_file(model.fitted_, directory / "rows.csv", directory / "out.csv")
        outputs = pl.read_csv(directory / "out.csv").select("prediction", "^probability_.*$")
        return outputs.to_series(-1).to_list()
    method = next(
        name
        for name in ("q_values", "act", "predict_proba", "decision_function", "transform", "predict")
        if hasattr(model, name)
    )
    return np.ravel(getattr(model, method)(np.array(inputs))).tolist()


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda content: content[:-5], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: b"\x80\x04cos\nsystem\n.", "not a model file"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "altered"),
        (lambda content: content.replace(b"0.99", b"0.98"), "altered"),
        (lambda content: safetensors.numpy.save({"a": np.zeros(1)}), "not one of Rachel's"),
        (
            lambda _: forge_file(SAMPLES / "NeuralQ.rachel", lambda content, _: content.update(format=99)),
            "newer release",
        ),
        (
            lambda _: forge_file(SAMPLES / "NeuralQ.rachel", lambda content, _: content.update(kind="os.system")),
            "unknown model type",
        ),
        (
            lambda _: forge_file(
                SAMPLES / "NeuralQ.rachel", lambda content, _: content["state"]["model"].update(hidden=[999])
            ),
            "weights should be",
        ),
    ],
)
def test_damaged_file_error_names_cause(corrupt, message, tmp_path):
    (tmp_path / "model").write_bytes(corrupt((SAMPLES / "NeuralQ.rachel").read_bytes()))
    with pytest.raises(ModelFileError, match=message):
        rachel.load(tmp_path / "model")


@pytest.mark.parametrize("name", ["planted:Env-v0", "planted.py:Game"])
def test_file_cannot_trigger_import(name, run_cli, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    Path("planted.py").write_text("open('ran', 'w').close()")
    Path("model").write_bytes(
        forge_file(SAMPLES / "NeuralQ.rachel", lambda content, _: content["state"]["env"].update(name=name))
    )
    assert "--env" in run_cli("evaluate", "model").err
    assert not Path("ran").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(json.loads((SAMPLES / "answers.json").read_text())))
def test_forged_file_is_rejected_or_usable(name, tmp_path):
    """Run with bounds checks on, as in CI, this also shows that no kernel reads outside its arrays."""
    rng, inputs = random.Random(name), json.loads((SAMPLES / "answers.json").read_text())[name][0]

    def iter_keys(node):
        for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
            yield node, key
            yield from iter_keys(node[key])

    def forge(content, arrays):
        if rng.random() < 0.5:
            node, key = rng.choice(list(iter_keys(content["state"])))
            node[key] = copy.deepcopy(rng.choice([None, -1, 0, 3, 10**12, 0.5, "x", [], [7, 7], {}, True]))
        else:
            array = arrays[key := rng.choice(sorted(arrays))]
            arrays[key] = np.array(
                rng.choice(
                    [
                        array[:-1],
                        array.astype("f2"),
                        array.ravel(),
                        array * 0 - 7,
                        array + 10**2 * (array.dtype != bool),
                        np.repeat(array, 2, 0),
                    ]
                ),
                order="C",
            )

    rejected_count = usable_count = 0
    for _ in range(60):
        (tmp_path / "model").write_bytes(forge_file(SAMPLES / f"{name}.rachel", forge))
        try:
            model = rachel.load(tmp_path / "model")
        except ModelFileError:
            rejected_count += 1
            continue
        with suppress(rachel.RachelError):
            run_inference(model, inputs, tmp_path)
            if getattr(model, "unfinished", False):
                model.resume(make_from_spec(model.env_spec), callback=lambda progress: progress.steps < 400)
            usable_count += 1
    assert rejected_count > 5
    assert usable_count > 0


def test_full_disk_keeps_previous_file(tmp_path, cards_agent):
    resource = pytest.importorskip("resource")
    cards_agent.save(tmp_path / "model")
    before, limits = (tmp_path / "model").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(rachel.RachelError, match="Cannot write"):
            cards_agent.save(tmp_path / "model")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_killed_process_leaves_resumable_checkpoint(tmp_path, cards_agent):
    program = "import rachel; rachel.NeuralQ(seed=0).learn('cards', 10**6, checkpoint='run', checkpoint_every=0)"
    for delay in 0.0, 0.013, 0.07:
        process = subprocess.Popen([sys.executable, "-c", program], cwd=tmp_path)
        while not (tmp_path / "run").exists() and process.poll() is None:
            time.sleep(0.005)
        time.sleep(delay)
        process.kill()
        process.wait()
        agent = rachel.load(tmp_path / "run")
        before = agent.steps
        assert agent.resume("cards", callback=lambda progress: False).steps > before > 0
        (tmp_path / "run").unlink()


def test_label_dtypes(tmp_path):
    X, y = np.arange(8.0)[:, None], np.arange(8) // 4
    rachel.LogisticRegression().fit(X, y.astype(">i4")).save(tmp_path / "model")
    assert rachel.load(tmp_path / "model").predict(X).tolist() == y.tolist()
    with pytest.raises(rachel.RachelError, match="cannot hold"):
        model_file._encode_value(y.astype(np.clongdouble), {})
