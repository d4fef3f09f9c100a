"""The models' presets against transformers, built from configs, on the same weights."""

import pytest
import torch
from torch import nn

import moelab
from moelab import gates
from moelab.gates.balance import pooled_balance_loss

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.xdist_group("transformers")  # importing it takes seconds

DIM, HIDDEN, EXPERTS, TOKENS = 32, 48, 32, 200


def theirs(family, part, device, **fields):
    """transformers' module `part`, with random weights and biases."""
    module = __import__(f"transformers.models.{family}.modeling_{family}", fromlist=[part])
    config = transformers.AutoConfig.for_model("llama4_text" if family == "llama4" else family)
    config.update({"hidden_size": DIM, "num_local_experts": EXPERTS, "num_experts": EXPERTS} | fields)
    built = getattr(module, part)(config)
    for tensor in [*built.parameters(), *(buffer for buffer in built.buffers() if buffer.is_floating_point())]:
        nn.init.normal_(tensor, std=DIM**-0.5 if tensor.requires_grad else 0.02)
    return built.to(device).eval()


def adopt(gate, router):
    linear = getattr(router, "classifier", router)
    gate.to(linear.weight.device).score.weight = linear.weight
    if gate.score.bias is not None:
        gate.score.bias = linear.bias
    if hasattr(router, "e_score_correction_bias"):
        gate.balance_bias.copy_(router.e_score_correction_bias)
    return gate.eval()


def spread(ids, weights, num_experts=EXPERTS):
    """[T, E] weights, since not every router sorts its choices."""
    return weights.new_zeros(len(ids), num_experts).scatter_add(1, ids.clamp(min=0), weights)


def assert_agree(ours, reference, inputs):
    """In value, and in the gradients of a random projection."""
    probe = torch.randn_like(reference)
    assert reference.any()
    torch.testing.assert_close(ours, reference)
    grads = [torch.autograd.grad((result * probe).sum(), inputs) for result in (ours, reference)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)


@pytest.fixture
def x(device):
    return torch.randn(TOKENS, DIM, device=device, requires_grad=True)


V2_GROUPS = {"topk_method": "group_limited_greedy", "n_group": 8, "topk_group": 3, "routed_scaling_factor": 16.0}


@pytest.mark.parametrize(
    ("name", "options", "family", "part", "fields"),
    [
        ("mixtral", {}, "mixtral", "MixtralTopKRouter", {}),
        ("qwen_moe", {"top_k": 4}, "qwen2_moe", "Qwen2MoeTopKRouter", {}),
        ("qwen_moe", {}, "qwen3_moe", "Qwen3MoeTopKRouter", {}),
        ("qwen_moe", {"renormalize": True}, "qwen3_moe", "Qwen3MoeTopKRouter", {"norm_topk_prob": True}),
        ("olmoe", {}, "olmoe", "OlmoeTopKRouter", {}),
        ("gpt_oss", {}, "gpt_oss", "GptOssTopKRouter", {}),
        ("deepseek_v2", {"num_groups": 1}, "deepseek_v2", "DeepseekV2TopkRouter", {"num_experts_per_tok": 6}),
        ("deepseek_v2", {"scale": 16}, "deepseek_v2", "DeepseekV2TopkRouter", {"num_experts_per_tok": 6} | V2_GROUPS),
        ("deepseek_v3", {}, "deepseek_v3", "DeepseekV3TopkRouter", {}),
        ("deepseek_v4", {}, "deepseek_v4", "DeepseekV4TopKRouter", {}),
        ("sparsemixer", {}, "phimoe", "PhimoeTopKRouter", {}),
        ("sparsemixer", {"epsilon": 0.2}, "phimoe", "PhimoeTopKRouter", {"router_jitter_noise": 0.2}),
    ],
)
def test_routers(device, x, name, options, family, part, fields):
    router = theirs(family, part, device, **fields)
    routing = adopt(gates.create(name, DIM, EXPERTS, **options), router)(x)
    logits, weights, ids = router(x)
    torch.testing.assert_close(routing.logits, logits)
    assert torch.equal(routing.experts.sort().values, ids.sort().values)
    assert_agree(spread(routing.experts, routing.weights), spread(ids, weights), [x, *router.parameters()])


def test_deepseek_v4s_hash_layers(device, x):
    router = theirs("deepseek_v4", "DeepseekV4HashRouter", device, vocab_size=50)
    router.tid2eid.copy_(torch.rand(50, EXPERTS).topk(6).indices)
    gate = gates.create("hash", DIM, EXPERTS, 6, table=router.tid2eid, score="sqrt_softplus", scale=1.5)
    token_ids = torch.randint(50, (TOKENS,), device=device)
    routing, (_, weights, ids) = adopt(gate, router)(x, token_ids=token_ids), router(x, token_ids)
    assert torch.equal(routing.experts, ids)
    assert_agree(routing.weights, weights, [x, router.weight])


def test_sparsemixer_in_training(device, x):
    router = theirs("phimoe", "PhimoeTopKRouter", device, router_jitter_noise=0.3).train()
    gate = adopt(gates.create("sparsemixer", DIM, EXPERTS, epsilon=0.3), router).train()
    _, weights, ids = router(x)
    probe, ours = torch.randn_like(weights), gate(x, replay=ids).weights
    grads = [torch.autograd.grad((w * probe).sum(), [x, router.weight]) for w in (ours, weights)]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    assert set((ours / weights).round(decimals=2).mul(100).round().flatten().tolist()) == {33, 100, 300}

    many = x[:1].detach().expand(40_000, -1)
    (_, weights, ids), routing = router(many), gate(many)
    assert len(ids[:, 0].unique()) > 2
    for slot in (slice(0, 1), slice(1, 2)):
        for amount in (torch.ones_like, torch.clone):
            draws = [
                spread(i[:, slot], amount(w[:, slot])) for i, w in [(ids, weights), (routing.experts, routing.weights)]
            ]
            error = (draws[0].var(0) + draws[1].var(0)).div(len(many)).sqrt()
            assert ((draws[0].mean(0) - draws[1].mean(0)).abs() <= 4.5 * error + 1e-7).all()


def share_mlp(layer, mlp):
    layer.shared.up.weight.data = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]).detach()
    layer.shared.down.weight = mlp.down_proj.weight


@pytest.mark.parametrize("top_k", [1, 2])
def test_llama4s_layer_weighs_the_input(device, x, top_k):
    block = theirs("llama4", "Llama4TextMoe", device, intermediate_size=HIDDEN, num_experts_per_tok=top_k)
    layer = moelab.MoE(DIM, HIDDEN, EXPERTS, "llama4", top_k, shared_experts=1).to(device)
    adopt(layer.gate, block.router)
    layer.experts.w1.data = block.experts.gate_up_proj.detach().mT.contiguous()
    layer.experts.w2.data = block.experts.down_proj.detach().mT.contiguous()
    share_mlp(layer, block.shared_expert)
    assert_agree(layer(x).output, block(x)[0], [x, block.router.weight])


def test_qwen2s_layer_weighs_its_shared_expert(device, x):
    sizes = {"moe_intermediate_size": HIDDEN, "shared_expert_intermediate_size": 2 * HIDDEN}
    block = theirs("qwen2_moe", "Qwen2MoeSparseMoeBlock", device, _experts_implementation="eager", **sizes)
    layer = moelab.MoE(DIM, HIDDEN, EXPERTS, "qwen_moe", 4, shared_experts=2, shared_gate=True).to(device)
    adopt(layer.gate, block.gate)
    layer.experts.w1, layer.experts.w2 = block.experts.gate_up_proj, block.experts.down_proj
    layer.shared_gate = block.shared_expert_gate
    share_mlp(layer, block.shared_expert)
    assert_agree(layer(x).output, block(x[None])[0], [x, block.gate.weight, *layer.experts.parameters()])


def test_longcats_layer_has_identity_experts(device, x):
    sizes = {"n_routed_experts": EXPERTS, "zero_expert_num": EXPERTS // 2, "expert_ffn_hidden_size": HIDDEN}
    block = theirs("longcat_flash", "LongcatFlashMoE", device, _experts_implementation="eager", **sizes)
    layer = moelab.MoE(DIM, HIDDEN, EXPERTS, "longcat").to(device)
    adopt(layer.gate, block.router)
    layer.experts.w1.data = block.experts.gate_up_proj.detach()[:EXPERTS]
    layer.experts.w2.data = block.experts.down_proj.detach()[:EXPERTS]
    (y, _, routing), ids = layer(x), block.router(x)[-1]  # newer routers put the logits first
    assert torch.equal(routing.chosen.sort().values, ids.sort().values)
    assert routing.demand.sum() == (routing.experts >= 0).sum() == (ids < EXPERTS).sum() < ids.numel()
    assert_agree(y, block(x[None])[0], [x, block.router.classifier.weight])


def test_the_pooled_loss_is_transformers_and_hides_opposite_collapses(device):
    from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

    gate, mask = gates.create("mixtral", 4, 4).to(device), torch.rand(3, 7, device=device) < 0.7
    layers = torch.randn(2, 3, 7, 4, device=device)
    expected = load_balancing_loss_func(tuple(layers.flatten(1, 2)), 4, 2, mask)
    torch.testing.assert_close(pooled_balance_loss([gate.route(logits, mask) for logits in layers]), expected)

    gate = gates.create("mixtral", 4, 4, 1).to(device)
    collapsed = [gate.route(logits.expand(5, 4)) for logits in 50 * torch.eye(4, device=device)]
    assert pooled_balance_loss(collapsed).item() == pytest.approx(1)
    assert [routing.losses["balance"].item() for routing in collapsed] == pytest.approx([4] * 4)
