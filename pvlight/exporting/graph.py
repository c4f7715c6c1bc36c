"""Editing the nodes of an ONNX graph."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper
from onnxscript.optimizer import remove_unused_nodes


class Editor:
    """Collects a new list of nodes for a model. The names that it makes start with ``prefix``."""

    def __init__(self, model: ModelProto, prefix: str) -> None:
        self.model, self._prefix = deepcopy(model), prefix
        self._constants = {tensor.name: tensor for tensor in model.graph.initializer}
        del self.model.graph.node[:]

    def keep(self, node: NodeProto) -> None:
        self.model.graph.node.append(node)

    def add(self, operator: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Append a node and return the name of its output. An input that is not a name becomes a constant."""
        graph, names = self.model.graph, []
        name = f"{self._prefix}{len(graph.node)}"
        for number, one in enumerate(inputs):
            names.append(one if isinstance(one, str) else f"{name}_input{number}")
            if not isinstance(one, str):
                graph.initializer.append(numpy_helper.from_array(np.asarray(one), names[-1]))
        self.keep(helper.make_node(operator, names, [output or name], f"node_{name}", **attributes))
        return output or name

    def constant(self, name: str) -> NDArray[Any] | None:
        return numpy_helper.to_array(self._constants[name]) if name in self._constants else None


Rule = Callable[[Editor, NodeProto, dict[str, Any]], bool]
"""Given a node and its attributes, a rule adds nodes in its place and returns True, or else returns False."""


def rewritten(model: ModelProto, rule: Rule) -> ModelProto:
    """Return a copy of the model with ``rule`` applied to each node, and without what is then unused."""
    editor = Editor(model, rule.__name__)
    for node in model.graph.node:
        if not rule(editor, node, {one.name: helper.get_attribute_value(one) for one in node.attribute}):
            editor.keep(node)
    remove_unused_nodes(editor.model)
    return editor.model


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hide the advice that the exporter and the quantizer give to their callers."""
    root, handler = logging.getLogger(), logging.NullHandler()
    disabled = root.manager.disable
    root.addHandler(handler)  # Without a handler, their first message would install one for good.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled)
        root.removeHandler(handler)
