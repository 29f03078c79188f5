"""From a merged program to ONNX nodes, loops included."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from tinygrad_de.files.exporting.converters import CONVERTERS
from tinygrad_de.files.exporting.errors import ExportError, refusal
from tinygrad_de.files.exporting.graph import Graph, Unsupported
from tinygrad_de.files.exporting.patterns import recognise
from tinygrad_de.programs.merging import Merged, Size, Step

OPSET, IR_VERSION = 18, 8
_MAX_BYTES = 2**31 - 2**24  # Protocol buffers end at 2 GiB.


def serialize(merged: Merged, batches: Sequence[int], free: Mapping[int, int], title: str) -> bytes:
    """The ONNX file of a program traced at `batches`. `free` maps positions of inputs to their batch axes."""
    input_names, output_names = _numbered("input", merged.inputs), _numbered("output", merged.outputs)
    g = Graph(batches, input_names + output_names)
    if free:
        position, axis = next(iter(free.items()))
        g.batch = g("Gather", g("Shape", input_names[position]), g.size(axis))
    outputs = emit(g, dict(zip(merged.inputs, input_names)), merged.outputs, output_names)
    if sum(len(tensor.raw_data) for tensor in g.initializers) > _MAX_BYTES:
        raise ExportError("export_onnx: the weights exceed the 2 GiB of one ONNX file. Export the model in parts")
    declared = [g.declare(name, step) for name, step in zip(input_names, merged.inputs)]
    graph = onnx.helper.make_graph(g.nodes, title, declared, outputs, g.initializers)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    model = onnx.helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="tinygrad_de")
    return bytes(model.SerializeToString())


def evaluate(file: bytes, inputs: Sequence[np.ndarray]) -> list[Any]:
    """Run a file on ONNX's own reference implementation."""
    from onnx.reference import ReferenceEvaluator

    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(file).run(None, dict(zip(_numbered("input", inputs), inputs))))


def _numbered(name: str, items: Sequence[object]) -> list[str]:
    return [name] if len(items) == 1 else [f"{name}_{number}" for number in range(len(items))]


def emit(g: Graph, given: Mapping[Step, str], outputs: Sequence[Step], names: Sequence[str]) -> list[Any]:
    """Add the nodes that compute `outputs`, under `names`, from the `given` steps. Returns their declarations."""
    needed: dict[Step, None] = {}
    waiting = list(outputs)
    while waiting:
        step = waiting.pop()
        if step not in needed and step not in given:
            recognise(step)
            needed[step] = None
            waiting += step.inputs
    picked: dict[Step, set[int]] = {}
    for step in needed:
        if step.op == "pick":
            picked.setdefault(step.inputs[0], set()).add(step.attributes["index"])
    results: dict[Step, Any] = dict(given)
    for step in sorted(needed, key=lambda step: (step.op != "constant", step.symbol.order)):
        inputs = [results[x] for x in step.inputs]
        g.dtype = (step.inputs[-1] if step.inputs else step).dtype
        try:
            if step.op == "pick":
                results[step] = inputs[0][step.attributes["index"]]
            elif step.op == "loop":
                results[step] = _loop(g, inputs, picked[step], **step.attributes)
            elif converter := CONVERTERS.get(step.op) or CONVERTERS.get(step.symbol.op.family):
                results[step] = converter(g, step, *inputs, **step.attributes)
            else:
                raise Unsupported("it has no ONNX converter. Compute it outside the model, or with other functions")
        except Unsupported as reason:
            named = next((x for x in needed if step in x.inputs), step) if step.op == "constant" else step
            raise refusal(named.symbol, str(reason)) from None
    return [g.declare(g.node("Identity", [results[step]], [name])[0], step) for step, name in zip(outputs, names)]


def _loop(
    g: Graph, inputs: list[str], picked: set[int], body: Merged, carried: int, scanned: int, length: Size, reverse: bool
) -> dict[int, str]:
    """A Scan node that stacks only the values that are picked. Returns its results by position."""
    inner, changing = g.inner(), carried + scanned
    names = [g.name("row") for _ in range(changing)]
    declared = [g.declare(name, step) for name, step in zip(names, body.inputs)]
    sequences = inputs[carried:changing]
    if not sequences:  # Scan takes its length from a sequence.
        sequences = [g.arange(length)]
        declared.append(onnx.helper.make_tensor_value_info(g.name("row"), onnx.TensorProto.INT64, []))
    stacked = sorted(index for index in picked if index >= carried)
    each_row = body.inputs[:carried] + body.steps
    outputs = body.outputs + [each_row[index - carried] for index in stacked]
    given = dict(zip(body.inputs, names + inputs[changing:]))
    results = emit(inner, given, outputs, [g.name("next") for _ in outputs])
    graph = onnx.helper.make_graph(inner.nodes, g.name("body"), declared, results)
    if reverse:  # Not every runtime has Scan's own directions.
        sequences = [g.flip(x) for x in sequences]
    names = [g.name("Scan") for _ in outputs]
    finals = g.node("Scan", inputs[:carried] + sequences, names, body=graph, num_scan_inputs=len(sequences))
    if reverse:
        finals[carried:] = [g.flip(x) for x in finals[carried:]]
    return dict(zip([*range(carried), *stacked], finals))
