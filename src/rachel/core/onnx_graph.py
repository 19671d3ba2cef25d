"""A builder of ONNX graphs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, checker, helper, numpy_helper

import rachel
from rachel.core.jit import Array
from rachel.errors import RachelError

_OPERATORS = {"relu": "Relu", "tanh": "Tanh", "sigmoid": "Sigmoid", "linear": "Identity"}
_MAX_CONSTANT_BYTES = checker.MAXIMUM_PROTOBUF - 2**24  # leaves 16 MB for the nodes


def _get_element_type(dtype: DTypeLike) -> int:
    return helper.np_dtype_to_tensor_dtype(np.dtype(object if np.dtype(dtype).kind == "U" else dtype))


class Graph:
    """Calling the graph adds an operator node. A string argument names a value; any other becomes a constant."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.constants: list[TensorProto] = []
        self._constant_bytes = 0

    def add_input(self, name: str, dtype: DTypeLike, *shape: int) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, _get_element_type(dtype), ["rows", *shape]))
        return name

    def add_optional_input(self, name: str, default: Array) -> str:
        """Add an input of ONNX's optional type, and return its value, or `default` (one row) if it is absent."""
        element_type, shape = _get_element_type(default.dtype), [f"{name}_rows", *default.shape[1:]]
        tensor_type = helper.make_tensor_type_proto(element_type, shape)
        self.inputs.append(helper.make_value_info(name, helper.make_optional_type_proto(tensor_type)))

        def create_branch(operator: str, argument: str) -> GraphProto:
            result = helper.make_tensor_value_info(f"rachel/{name}_{operator}", element_type, None)
            return helper.make_graph([helper.make_node(operator, [argument], [result.name])], operator, [], [result])

        return self(
            "If",
            self("OptionalHasElement", name),
            then_branch=create_branch("OptionalGetElement", name),
            else_branch=create_branch("Identity", self._add_constant(default)),
        )

    def add_output(self, name: str, value: str, dtype: DTypeLike, *shape: int) -> None:
        while any(name == graph_input.name for graph_input in self.inputs):
            name += "_"
        self.nodes.append(helper.make_node("Identity", [value], [name]))
        self.outputs.append(helper.make_tensor_value_info(name, _get_element_type(dtype), ["rows", *shape]))

    def __call__(self, operator: str, *arguments: Any, **attributes: Any) -> str:
        names = [argument if isinstance(argument, str) else self._add_constant(argument) for argument in arguments]
        domain = "ai.onnx.ml" if operator in ("LabelEncoder", "TreeEnsembleRegressor") else ""
        result = f"rachel/{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], domain=domain, **attributes))
        return result

    def add_cast(self, value: str, dtype: DTypeLike) -> str:
        return self("Cast", value, to=_get_element_type(dtype))

    def add_layers(self, value: str, matrices: Sequence[Array], activation: str) -> str:
        """Add a dense network. Each matrix has its bias as the last row, and the last layer is linear."""
        for layer, matrix in enumerate(matrices, 1):
            value = self("Add", self("MatMul", value, matrix[:-1]), matrix[-1])
            value = self(_OPERATORS[activation], value) if layer < len(matrices) else value
        return value

    def to_bytes(self) -> bytes:
        graph = helper.make_graph(self.nodes, "rachel", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", 17)]
        opsets += [helper.make_opsetid("ai.onnx.ml", 3)] if any(node.domain for node in self.nodes) else []
        producer = {"producer_name": "rachel", "producer_version": rachel.__version__}
        return helper.make_model(graph, opset_imports=opsets, ir_version=8, **producer).SerializeToString()

    def _add_constant(self, value: ArrayLike) -> str:
        array, name = np.asarray(value), f"rachel/constant{len(self.constants)}"
        self._constant_bytes += array.nbytes
        if self._constant_bytes > _MAX_CONSTANT_BYTES:
            raise RachelError("This model is too large to export: an ONNX file holds at most 2 GB.")
        self.constants.append(numpy_helper.from_array(array.astype(object) if array.dtype.kind == "U" else array, name))
        return name
