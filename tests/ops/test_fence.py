"""Weighed inputs under a compiler, behind a norm, as in a block of Llama 4."""

import pytest
import torch
import torch.nn.functional as F
from oracle import relative_error
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from moelab.ops import fused_moe

pytestmark = pytest.mark.usefixtures("fresh_compiler")
EXPERTS, HIDDEN = 4, 64


def gradients(compiler, tokens, dim, dtype, device, weigh_inputs=True):
    torch.manual_seed(0)
    (x, dy), weights = torch.randn(2, tokens, dim, device=device, dtype=dtype), torch.rand(tokens, 2, device=device)
    w1, w2 = (torch.randn(EXPERTS, *shape).to(x) / 16 for shape in ((2 * HIDDEN, dim), (dim, HIDDEN)))
    experts = torch.rand(tokens, EXPERTS, device=device).topk(2).indices

    def block(x, weights):
        return x + fused_moe(F.rms_norm(x, (dim,)), w1, w2, experts, weights, weigh_inputs=weigh_inputs)

    leaves = x.requires_grad_(), weights.requires_grad_()
    return torch.autograd.grad(compiler(block)(*leaves), leaves, dy)


@pytest.mark.parametrize("weigh_inputs", [False, True])
def test_only_the_sum_over_weighed_inputs_is_fenced_and_no_gradient_changes(weigh_inputs, device):
    operators = []

    def note(graph, _):
        operators.extend(node.target for node in graph.graph.nodes)
        return make_boxed_func(graph)

    def compiled(block):
        return torch.compile(block, fullgraph=True, backend=aot_autograd(fw_compiler=note))

    case = 24, 32, torch.float32, device, weigh_inputs
    torch.testing.assert_close(gradients(compiled, *case), gradients(lambda block: block, *case))
    assert operators.count(torch.ops.moelab.opaque_copy.default) == weigh_inputs


@pytest.mark.gpu
def test_inductor_gives_the_gradients_at_a_width_that_one_warp_sums(device):
    case = 16384, 256, torch.bfloat16, device
    for pair in zip(gradients(torch.compile, *case), gradients(lambda block: block, *case), strict=True):
        assert relative_error(*pair) < 0.02
