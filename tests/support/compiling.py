"""Compile with Inductor's decompositions and partitioner but no code generation, and keep the graphs."""

import math

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.decomposition import select_decomp_table

from compat._graph import hints, ops


class Partitioned:
    def __init__(self, function, *, decompose=True, **options):
        torch.compiler.reset()
        decompositions = dict(select_decomp_table()) if decompose else {}
        decompositions.pop(torch.ops.aten.native_dropout.default, None)  # so that it draws eager's mask
        backend = aot_autograd(
            fw_compiler=boxed_nop,
            partition_fn=self._partition,
            decompositions=decompositions,
            keep_inference_input_mutations=True,
        )
        self.run = torch.compile(function, backend=backend, fullgraph=True, **options)
        self.compilations = 0

    def _partition(self, *args, **kwargs):
        self.forward, self.backward = min_cut_rematerialization_partition(*args, **kwargs)
        self.compilations += 1
        return self.forward, self.backward

    def __call__(self, *args):
        return self.run(*args)

    def whole_values(self, width, tokens=32):
        """The values of this width, outside the loops, with rows for at least so many tokens."""
        nodes = [*self.forward.graph.nodes, *self.backward.graph.nodes]
        shapes = [(node, hints.shape(node)) for node in nodes if not ops.is_view(node)]
        return [node for node, shape in shapes if shape[-1:] == (width,) and math.prod(shape[:-1]) >= tokens]

    def count(self, name):
        """How often the backward calls an op whose name holds `name`, not counting that op's own backward."""
        targets = [
            f"{node.target}{[a for a in node.args if callable(a)]}"
            for node in self.backward.graph.nodes
            if node.op == "call_function"
        ]
        return sum(name in target and "backward" not in target for target in targets)


def gradients(function, inputs, parameters):
    """The loss and its gradients, from a fixed seed."""
    torch.manual_seed(1)
    loss = function(*inputs)
    return [loss.detach(), *torch.autograd.grad(loss, list(parameters))]


def relative_error(got, want):
    """The worst over the tensors. A gradient that is zero but for rounding is judged against the largest."""
    floor = max(w.float().norm() for w in want[1:]) * 0.01
    errors = [
        ((g.float() - w.float()).norm() / max(w.float().norm(), floor)).item()
        for g, w in zip(got, want, strict=True)
    ]
    return torch.tensor(errors).max().item()  # Python's `max` would pass over a NaN


def error_against_eager(compiled, model, inputs):
    return relative_error(
        gradients(compiled, inputs, model.parameters()), gradients(model, inputs, model.parameters())
    )
