import sys

import numpy as np
import pytest

import rachel
from rachel.core.onnx_graph import Graph


@pytest.mark.parametrize(
    ("module", "arguments"),
    [
        ("onnx", "export cards --out x.onnx"),
        ("tensorboardX", "train cards --tensorboard logs"),
        ("distributed", "sweep cards --out runs --scheduler 127.0.0.1:1"),
    ],
)
def test_missing_extra_prints_install_command(run_cli, monkeypatch, cards_agent, module, arguments):
    cards_agent.save("cards")
    monkeypatch.setitem(sys.modules, module, None)
    assert "pip install '.[" in run_cli(*arguments.split()).err


def test_graph_over_2_gb_raises():
    with pytest.raises(rachel.RachelError, match="at most 2 GB"):
        Graph()("MatMul", "X", np.broadcast_to(0.0, (2**14, 2**14)))
