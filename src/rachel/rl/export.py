"""A network agent as an ONNX graph, including input normalization, masking and action selection."""

import numpy as np

from rachel.core.jit import Array
from rachel.core.nn.network import get_layer_matrices
from rachel.core.onnx_graph import Graph
from rachel.rl.agents.alphazero import AlphaZero
from rachel.rl.agents.base import Agent
from rachel.rl.agents.neural_q import NeuralQ
from rachel.rl.agents.ppo import PPO
from rachel.rl.envs.spaces import ObservationCodec
from rachel.rl.kernels.observation_encoding import CLIP, Normalizer
from rachel.rl.kernels.popart import OFFSET, SCALE

FLOAT = np.float32


def build_agent_graph(agent: NeuralQ | PPO | AlphaZero) -> Graph:
    graph, codec, action = Graph(), agent.spaces.observation, agent.spaces.action
    observation = graph.add_input("observation", FLOAT, codec.size)
    outputs = _add_network(graph, agent, graph("Sub", observation, codec.starts.astype(FLOAT)))
    if action.continuous_dim:
        scaled = graph("Add", graph("Mul", outputs, action.radius.astype(FLOAT)), action.center.astype(FLOAT))
        low, high = (bound.astype(FLOAT).ravel() for bound in (action.space.low, action.space.high))
        clipped = graph("Reshape", graph("Min", graph("Max", scaled, low), high), [-1, *action.space.shape])
        graph.add_output("action", clipped, FLOAT, *action.space.shape)
        return graph
    if isinstance(agent, NeuralQ):
        outputs = _add_q_head(graph, agent, outputs)
    elif isinstance(agent, AlphaZero):  # the values follow the logits
        outputs = graph("Slice", outputs, [0], [action.count], [1])
    mask = _add_mask(graph, agent, observation)
    scores = outputs
    if agent.hidden_information:  # the maximum of logits plus Gumbel noise is a sample from their softmax
        uniform = graph("RandomUniformLike", outputs, low=1e-30)
        scores = graph("Sub", outputs, graph("Log", graph("Neg", graph("Log", uniform))))
    best = graph("ArgMax", graph("Where", mask, scores, FLOAT(-np.inf)), axis=1, keepdims=0)
    graph.add_output("action", graph("Gather", action.table.astype(np.int64), best), np.int64, *action.space.shape)
    graph.add_output("q_values" if isinstance(agent, NeuralQ) else "logits", outputs, FLOAT, action.count)
    if agent.hidden_information:
        probabilities = graph("Softmax", graph("Where", mask, outputs, FLOAT(-np.inf)), axis=1)
        graph.add_output("probabilities", probabilities, FLOAT, action.count)
    return graph


def _add_mask(graph: Graph, agent: Agent, observation: str) -> str | Array:
    """Return the legal actions. They are an input only if the env has masks that are not part of its observation."""
    all_legal = np.ones((1, agent.spaces.action.count), bool)
    if columns := _find_mask_columns(agent.spaces.observation):
        return graph.add_cast(graph("Gather", observation, columns, axis=1), bool)
    if agent.has_masks is None:
        return graph.add_optional_input("mask", all_legal)
    return graph.add_input("mask", bool, all_legal.size) if agent.has_masks else all_legal


def _find_mask_columns(codec: ObservationCodec) -> list[int]:
    """Return the columns of a Dict observation's "action_mask"."""
    paths = [path for path, leaf in codec.leaves for _ in range(int(np.prod(leaf.shape)))]
    return [column for column, path in enumerate(paths) if path == ("action_mask",)]


def _add_network(graph: Graph, agent: NeuralQ | PPO | AlphaZero, observation: str) -> str:
    """Add the forward pass of `kernels.observation_encoding`, without its deduplication of slots."""
    spec, size, output_count = agent.network_spec, agent.spaces.observation.size, agent.get_output_count()
    slot_count, per_slot = spec.get_slot_count(agent.spaces), spec.slot_actions
    matrices = get_layer_matrices(spec.get_layer_sizes(output_count), agent.weights)
    shared_start = slot_count * spec.slot_size
    shared = graph("Slice", observation, [shared_start], [size], [1])
    shared = _add_encoding(graph, spec.normalizer, shared, slice(spec.slot_size, None)) if size > shared_start else ""
    if not slot_count:
        return graph.add_layers(shared, matrices, spec.activation)
    slots = graph("Reshape", graph("Slice", observation, [0], [shared_start], [1]), [-1, slot_count, spec.slot_size])
    slots, broadcast_shape = _add_encoding(graph, spec.normalizer, slots, slice(spec.slot_size)), [1, slot_count, 1]
    mean = graph("Expand", graph("ReduceMean", slots, axes=[1]), broadcast_shape)
    inputs = [slots, mean, graph("Mul", slots, mean)]
    inputs += [graph("Expand", graph("Unsqueeze", shared, [1]), broadcast_shape)] if shared else []
    slot_outputs = graph.add_layers(graph("Concat", *inputs, axis=2), matrices, spec.activation)
    outputs = [graph("Flatten", graph("Slice", slot_outputs, [0], [per_slot], [2]))] if per_slot else []
    if output_count > per_slot:
        global_outputs = graph("Slice", slot_outputs, [per_slot], [output_count], [2])
        outputs.append(graph("ReduceMean", global_outputs, axes=[1], keepdims=0))
    return graph("Concat", *outputs, axis=1)


def _add_encoding(graph: Graph, normalizer: Normalizer, values: str, columns: slice) -> str:
    categories = normalizer.categories[columns]
    scaled = graph("Mul", graph("Sub", values, normalizer.shift[columns]), normalizer.scale[columns])
    scaled = graph("Clip", scaled, FLOAT(-CLIP), FLOAT(CLIP))
    if not categories.any():
        return scaled
    input_counts = np.maximum(categories, 1)
    sources = np.repeat(np.arange(len(input_counts)), input_counts)
    input_categories = np.concatenate([np.arange(count, dtype=FLOAT) for count in input_counts])
    one_hot = graph.add_cast(graph("Equal", graph("Gather", values, sources, axis=-1), input_categories), FLOAT)
    return graph("Where", categories[sources] > 0, one_hot, graph("Gather", scaled, sources, axis=-1))


def _add_q_head(graph: Graph, agent: NeuralQ, outputs: str) -> str:
    count = agent.spaces.action.count
    advantages, value = graph("Slice", outputs, [0], [count], [1]), graph("Slice", outputs, [count], [count + 1], [1])
    if agent.output == "sigmoid":
        return graph("Sigmoid", advantages)
    normalized = graph("Add", graph("Sub", value, graph("ReduceMean", advantages, axes=[1])), advantages)
    return graph("Add", graph("Mul", normalized, FLOAT(agent.popart[SCALE])), FLOAT(agent.popart[OFFSET]))
