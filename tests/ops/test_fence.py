"""Where the fence stands. Only a whole compiled block goes wrong without it, which tests/lab/test_train.py has."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from moelab.ops import fused_moe

pytestmark = pytest.mark.usefixtures("fresh_compiler")
TOKENS, DIM, EXPERTS, HIDDEN = 24, 32, 4, 64


def gradients(compiler, device, weigh_inputs):
    torch.manual_seed(0)
    (x, dy), weights = torch.randn(2, TOKENS, DIM, device=device), torch.rand(TOKENS, 2, device=device)
    w1, w2 = (torch.randn(EXPERTS, *shape).to(x) / 16 for shape in ((2 * HIDDEN, DIM), (DIM, HIDDEN)))
    experts = torch.rand(TOKENS, EXPERTS, device=device).topk(2).indices

    def block(x, weights):
        return x + fused_moe(F.rms_norm(x, (DIM,)), w1, w2, experts, weights, weigh_inputs=weigh_inputs)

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

    case = device, weigh_inputs
    torch.testing.assert_close(gradients(compiled, *case), gradients(lambda block: block, *case))
    assert operators.count(torch.ops.moelab.opaque_copy.default) == weigh_inputs
