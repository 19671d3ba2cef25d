import pytest

import rachel


def run_onnx(model, output_directory, *inputs):
    onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")
    rachel.export(model, output_directory / "model.onnx")
    onnx.checker.check_model(output_directory / "model.onnx", full_check=True)
    session = onnxruntime.InferenceSession(output_directory / "model.onnx")
    names = [value_info.name for value_info in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=False)))
