"""From a graph to what the kernels run: fused nodes, and the buffers that they read and write.

Training, prediction and compiled callers all run what `plan_graph` returns. It alone knows which
operations are neighbours.
"""

import math
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from bpfast.engine.settings import Graph, Operation

NONE = -1  # in place of a buffer's number
# How far a pass goes. "hidden signals" is "signals" without those of X.
TRAINING = ("loss", "hidden signals", "signals", "gradient", "backward", "update")
KEEPING_SIGNALS = ("hidden signals", "signals", "backward")


class Traits(NamedTuple):
    """What the planner has to know about a kind of operation."""

    inputs: int = 1
    parameters: int = 0
    in_place: bool = True  # y may overwrite x, and dx may overwrite dy
    forward: bool = True  # with no such pass, y is x
    backward: bool = True  # with no such pass, dx is dy
    keeps_input: bool = False  # its gradient reads x
    multiplies: bool = False  # its first parameter is the matrix of a product
    writes_dx: bool = True  # if not, its backward pass is only for its parameters


TRAITS = {
    "dense": Traits(parameters=2, in_place=False, keeps_input=True, multiplies=True),
    "norm": Traits(parameters=2),
    "periodic": Traits(parameters=3, in_place=False, keeps_input=True, writes_dx=False),
    "scale": Traits(parameters=1, keeps_input=True),
    "lookup": Traits(parameters=2, multiplies=True, writes_dx=False),
    "activation": Traits(),
    "dropout": Traits(),
    "noise": Traits(backward=False),
    "add": Traits(inputs=2, backward=False),
    "sparsity": Traits(forward=False),
}


@dataclass
class Buffer:
    """Rows of values or of error signals."""

    width: int
    height: str = "block"  # a row for each row of the "block", for each "shard", or just "one"
    memory: int = NONE  # the first buffer that lies in the same memory
    sparse: bool = False


@dataclass
class Node:
    """An operation, with whatever was fused into it. The fields are those of ops/node.pyx."""

    kind: str
    source: int  # these three count the graph's buffers, and the later numbers the program's
    skip: int
    result: int
    parameters: tuple[int, ...]
    function: str
    forward: bool
    backward: bool
    dropout: int = 0
    rectifies: bool = False
    gates: bool = False
    x: int = NONE
    other: int = NONE
    y: int = NONE
    dx: int = NONE
    dy: int = NONE
    carried: int = NONE
    saved: tuple[int, ...] = ()
    sums: tuple[int, ...] = ()


@dataclass
class Layout:
    """The nodes in forward order. Buffer 0 is X."""

    widths: list[int]  # of the graph's buffers
    nodes: list[Node]
    level_count: int  # X's columns that are not in buffer 0
    levels: int = NONE  # the buffer that they are in
    buffers: list[Buffer] = field(default_factory=list)
    # For each parameter, the buffers whose product is its descent, as in matmul/descent.pyx.
    factors: dict[int, tuple[int, int]] = field(default_factory=dict)
    # For some of the graph's buffers, the buffer that holds their error signals after a step.
    signals: dict[int, int] = field(default_factory=dict)

    def add_buffer(self, width: int, height: str = "block", sparse: bool = False) -> int:
        self.buffers.append(Buffer(width, height, len(self.buffers), sparse))
        return len(self.buffers) - 1

    @property
    def takes_sparse_rows(self) -> bool:
        """Whether only a product reads X. If not, sparse rows are gathered as dense ones."""
        is_skipped = any(node.skip == 0 for node in self.nodes)
        return self.nodes[0].kind == "dense" and not is_skipped and not self.level_count


def plan_graph(graph: Graph, goal: str, saving_functions: frozenset[str]) -> Layout:
    """`saving_functions` are the activations whose slope does not follow from their output."""
    widths = _widths(graph)
    layout = Layout(widths, _nodes(graph), graph.inputs - widths[0])
    _fuse(layout.nodes)
    _place_values(layout, goal, saving_functions)
    if goal == "predict":
        _share_memory(layout)
    elif goal == "loss":
        layout.nodes[-1].dx = layout.add_buffer(layout.widths[-1])
    else:
        _place_error_signals(graph, layout, goal)
    return layout


def _output_width(graph: Graph, operation: Operation, widths: list[int]) -> int:
    width = widths[-1]
    shapes = [graph.parameters[place].shape for place in operation.parameters]
    needed: list[tuple[int, ...]] = [(width,)] * len(shapes)
    if operation.kind == "dense":
        fan_out = max((1, *shapes[0][-1:]))
        width, needed = fan_out, [(width, fan_out), (fan_out,)]
    elif operation.kind == "lookup":
        levels = max((1, *shapes[0][:1]))
        needed = [(levels, width), (levels,)]
    elif operation.kind == "periodic":
        values, columns, features = (max(1, size) for size in (*shapes[2], 1, 1, 1)[:3])
        each = (min(columns, width), features)
        width, needed = width + values * columns, [each, each, (values, *each)]
    if shapes != needed:
        raise ValueError(f"{operation} has parameters of shapes {shapes}, but needs {needed}.")
    if any(widths[buffer] != widths[-1] for buffer in operation.inputs):
        raise ValueError(f"{operation} needs inputs of one width.")
    return width


def _widths(graph: Graph) -> list[int]:
    """Checks the graph, and returns the width of each of its buffers."""
    operations, widths = graph.operations, [graph.inputs]
    kinds = [operation.kind for operation in operations]
    if graph.inputs < 1 or "dense" not in kinds or kinds[-1] != "activation":
        raise ValueError("A graph needs inputs and a dense operation, and ends with an activation.")
    if kinds.count("sparsity") + kinds.count("lookup") > 1:
        raise ValueError("A graph may have only one sparsity operation or one lookup.")
    places = sorted(place for operation in operations for place in operation.parameters)
    if places != list(range(len(graph.parameters))):
        raise ValueError("Each parameter must belong to exactly one operation.")
    if "periodic" in [operation.kind for operation in operations if operation.parameters][1:]:
        raise ValueError("No operation with parameters may come before a periodic one.")
    for lookup in (o for o in operations if o.kind == "lookup" and o.parameters):
        widths[0] -= sum(graph.parameters[lookup.parameters[0]].shape[:1])
        if widths[0] < 1:
            raise ValueError(f"{lookup} must leave at least one of X's columns to buffer 0.")
    skippable: set[int] = set()
    for number, operation in enumerate(operations):
        if operation.kind not in TRAITS:
            raise ValueError(f"There is no operation {operation.kind!r}, only {list(TRAITS)}.")
        traits, skips = TRAITS[operation.kind], set(operation.inputs) - {number}
        if (len(operation.inputs), len(operation.parameters)) != traits[:2]:
            raise ValueError(f"{operation} needs {traits[0]} inputs and {traits[1]} parameters.")
        if len(skips) != traits.inputs - 1 or number not in operation.inputs or skips - skippable:
            raise ValueError(
                f"{operation} must read buffer {number}. Any other input must be that of an "
                f"earlier dense operation, and of nothing else."
            )
        skippable -= skips
        if operation.kind == "dense":
            skippable.add(number)
        widths.append(_output_width(graph, operation, widths))
    return widths


def _nodes(graph: Graph) -> list[Node]:
    """A node for each operation. Dropout is a part of the activation's kernel."""
    nodes: list[Node] = []
    dropouts = 0
    for number, (kind, inputs, parameters, function) in enumerate(graph.operations):
        traits, skip = TRAITS[kind], min(inputs) if len(inputs) > 1 else NONE
        node = Node(
            kind, number, skip, number + 1, parameters, function, traits.forward, traits.backward
        )
        if kind == "dropout":
            dropouts += 1
            node.kind, node.function, node.dropout = "activation", "identity", dropouts
        elif kind == "activation" and function == "identity":
            node.forward = node.backward = False
        elif function == "softmax" and number + 1 < len(graph.operations):
            raise ValueError("Only the last operation can be a softmax.")
        nodes.append(node)
    return nodes


def _is_relu(node: Node) -> bool:
    return node.kind == "activation" and node.function == "relu" and not node.dropout


def _fuse(nodes: list[Node]) -> None:
    """The last activation stays as it is: training leaves it to the loss."""
    merged = set()
    for first, second in pairwise(nodes):
        if first.kind == "activation" and not first.dropout and second.dropout:
            first.dropout, first.result = second.dropout, second.result
            first.forward = first.backward = True
            merged.add(second.source)
    nodes[:] = [node for node in nodes if node.source not in merged]
    skips = {node.skip for node in nodes}
    for first, second in pairwise(nodes[:-1]):
        if TRAITS[first.kind].multiplies and _is_relu(second):
            first.rectifies, second.forward = True, False
        if first.kind == "sparsity" and second.kind == "dense" and first.result not in skips:
            # The product starts from the penalty, as it would from a skip's error signals.
            first.backward = False
    running = [node for node in nodes[:-1] if node.kind != "sparsity" or node.backward]
    for first, second in pairwise(running):
        if _is_relu(first) and second.kind == "dense":
            second.gates, first.backward = True, False


def _place_values(layout: Layout, goal: str, saving_functions: frozenset[str]) -> None:
    """Each node writes over its input, unless the backward pass or the loss will read that."""
    goes_back = goal in TRAINING[1:]
    values = {0: layout.add_buffer(layout.widths[0])}
    kept = {0} if goal in TRAINING else set()  # X may be its own target
    for node in layout.nodes:
        width = layout.widths[node.result]
        node.x, node.other = values[node.source], values.get(node.skip, NONE)
        if goes_back and TRAITS[node.kind].keeps_input:
            kept.add(node.x)
        in_place = not node.forward or (TRAITS[node.kind].in_place and node.x not in kept)
        node.y = values[node.result] = node.x if in_place else layout.add_buffer(width)
        if node.kind == "sparsity":
            node.saved = (layout.add_buffer(width, "one"),)
        elif node.kind == "lookup":
            node.other = layout.levels = layout.add_buffer(layout.level_count, sparse=True)
            if goes_back:
                node.saved = (layout.add_buffer(layout.level_count, sparse=True),)
        elif not goes_back or node is layout.nodes[-1]:
            continue
        elif node.kind == "norm":
            node.saved = (layout.add_buffer(width), layout.add_buffer(1))
        elif node.function in saving_functions:
            node.saved = (layout.add_buffer(width),)
        elif node.kind == "activation" and node.backward:
            kept.add(node.y)
    if layout.nodes[-1].function == "softmax" and layout.nodes[-1].x in kept:
        raise ValueError("A softmax writes over its input, which may not be another activation's.")


def _place_error_signals(graph: Graph, layout: Layout, goal: str) -> None:
    """Likewise, from the loss down to the first parameter or, to keep the signals, to X."""
    *nodes, last = layout.nodes
    keeps_signals = goal in KEEPING_SIGNALS
    lowest = min(node.result for node in nodes if node.parameters)
    if goal in ("signals", "backward"):
        lowest = 0
        if not all(TRAITS[node.kind].writes_dx for node in nodes):
            raise ValueError("No error signals reach X through a periodic operation or a lookup.")
    signals = last.dx = layout.add_buffer(layout.widths[-1])
    layout.signals[last.source] = signals
    kept = {signals} if keeps_signals else set()
    skipped: dict[int, int] = {}  # what an add has passed to its earlier input
    penalties = {n.result: n.saved[0] for n in nodes if n.kind == "sparsity" and not n.backward}
    for node in reversed(nodes):
        node.dy, width = signals, layout.widths[node.source]
        if node.kind == "dense":
            kept.add(node.dy)
            weights, biases = node.parameters
            layout.factors |= {weights: (node.x, node.dy), biases: (NONE, node.dy)}
        elif node.parameters:
            if node.kind == "lookup":
                kept.add(node.dy)
                layout.factors[node.parameters[0]] = (node.saved[0], node.dy)
            # Its backward pass sums each other parameter's descent over each shard.
            for place in node.parameters:
                if place not in layout.factors:
                    size = math.prod(graph.parameters[place].shape)
                    layout.factors[place] = (NONE, layout.add_buffer(size, "shard"))
            node.sums = tuple(layout.factors[place][1] for place in node.parameters)
        elif node.skip != NONE:
            skipped[node.skip] = node.dy
        if node.source < lowest and not node.sums:
            node.backward = False
        if node.backward and TRAITS[node.kind].writes_dx:
            node.carried = skipped.pop(node.source, NONE)
            signals = node.dy if TRAITS[node.kind].in_place else node.carried
            if signals == NONE or signals in kept or signals in skipped.values():
                signals = layout.add_buffer(width)
            node.carried = penalties.get(node.source, node.carried)
        node.dx = signals
        if keeps_signals and node.source >= lowest and (node.function or node.source == 0):
            kept.add(signals)
            layout.signals[node.source] = signals


def _share_memory(layout: Layout) -> None:
    """With no backward pass, a buffer takes the memory of one that has had its last reader."""
    last_reader = {buffer: node for node in layout.nodes for buffer in (node.x, node.other)}
    vacant: list[int] = []
    for node in layout.nodes:
        if node.y != node.x and vacant:
            layout.buffers[node.y].memory = vacant.pop()
        for buffer in {node.x, node.other} - {node.y, layout.levels, NONE}:
            if buffer and last_reader[buffer] is node:
                vacant.append(layout.buffers[buffer].memory)
