import shutil

import pytest

import rachel
from rachel import RachelError
from rachel.cli.outputs import OutputKind, check_output, detect_output_kind
from rachel.games import GridWorld


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prediction\n1.5\n", OutputKind.PREDICTIONS),
        ("prediction,lower,upper,line,warning,id\n", OutputKind.PREDICTIONS),
        ('prediction,"probability_a,b",probability_c,line\n', OutputKind.PREDICTIONS),
        ("cluster\n0\n1\n", OutputKind.CLUSTERS),
        ("component_1,component_2\n0.5,1\n", OutputKind.COMPONENTS),
        ("prediction,actual\n1,2\n", None),
        ("cluster\nPleiades\n", None),
        ("cluster,size\n1,2\n", None),
        ("observation,action\n1,2\n", None),
        ("<!doctype html>\n<title>Mine</title>", None),
        ("\x08\x08\x12\x07pytorch\x1a", None),
        ("\x02\0\0\0\0\0\0\0{}", None),
    ],
)
def test_detect_output_kind(tmp_path, content, expected):
    (tmp_path / "file").write_text(content)
    assert detect_output_kind(tmp_path / "file") is expected


def test_written_outputs_are_detected(tmp_path):
    from rachel.reports.html import write_report
    from rachel.reports.summary import Summary

    agent = rachel.QLearning(seed=0).learn(GridWorld(), 200)
    agent.save(tmp_path / "agent")
    rachel.export(agent, tmp_path / "policy.csv")
    rachel.export(agent, tmp_path / "policy.json")
    rachel.export(rachel.Ridge().fit([[0.0], [1.0]], [0.0, 1.0]), tmp_path / "model.onnx")
    write_report(tmp_path / "report.html", "Title", Summary(), [])
    assert {path.name: detect_output_kind(path) for path in tmp_path.iterdir()} == {
        "agent": OutputKind.AGENT,
        "policy.csv": OutputKind.POLICY_TABLE,
        "policy.json": OutputKind.POLICY_TABLE,
        "model.onnx": OutputKind.ONNX,
        "report.html": OutputKind.REPORT,
    }


def test_only_force_replaces_another_kind(tmp_path, root):
    path = tmp_path / "model.rachel"
    shutil.copy(root / "tests/core/serialization/format_1/TableModel.rachel", path)
    check_output(path, OutputKind.TABLE_MODEL)
    check_output(path, OutputKind.AGENT, force=True)
    with pytest.raises(RachelError, match=r"holds a table model, not an agent.*--force"):
        check_output(path, OutputKind.AGENT)
    with pytest.raises(RachelError, match="already uses"):
        check_output(path, OutputKind.TABLE_MODEL, inputs=[None, path], force=True)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("p.xlsx", OutputKind.PREDICTIONS), ("m.CSV", OutputKind.AGENT), ("r.pdf", OutputKind.REPORT)],
)
def test_wrong_suffix_is_refused_with_force(tmp_path, name, kind):
    with pytest.raises(RachelError, match="ends in"):
        check_output(tmp_path / name, kind, force=True)
