"""transformers models with moelab's experts, held to their own eager loops."""

import copy
import runpy
import sys
from importlib import import_module
from pathlib import Path

import peft
import pytest
import torch
import transformers
from hf_families import EXPERTS, FAMILIES, TOP_K, experts_of, tiny_batch, tiny_model
from oracle import relative_error
from torch import nn
from transformers.activations import ACT2FN
from transformers.integrations import moe

from moelab import hf
from moelab.hf import experts as back_end
from moelab.hf.activations import _CLAMPED, activation_name, clamped_name
from moelab.kernels.activations import ACTIVATIONS, find_activation

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing")  # its successor is not in 5.17
LAYOUTS = ["mixtral", "gpt_oss", "deepseek_v4", "nemotron_h", "aria", "ergo"]
UNFUSED = {"ergo"}


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    """The names of moelab's functions, as they are called."""
    hf.register()
    seen = []

    def spy(name, function):
        return lambda *tensors, **options: seen.append(name) or function(*tensors, **options)

    for name in ("routed_experts", "unfused_experts"):
        monkeypatch.setattr(back_end, name, spy(name, getattr(back_end, name)))
    return seen


def results(model, implementation, batch):
    """The logits, and the gradient of each parameter that gets one."""
    model.set_experts_implementation(implementation)
    model.zero_grad()
    output = model(**batch, labels=batch["input_ids"], use_cache=False)
    output.loss.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    return {"logits": output.logits.detach()} | grads


def errors(actual, expected):
    assert actual.keys() == expected.keys()
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def assert_same(actual, expected, tolerance=2e-5):
    assert {name: error for name, error in errors(actual, expected).items() if not error <= tolerance} == {}


def module_inputs(module, device, dtype=torch.float32, tokens=9):
    weight = module.down_proj
    x = torch.randn(tokens, weight.shape[2 if module.is_transposed else 1], device=device, dtype=dtype)
    weights, ids = torch.rand(tokens, EXPERTS, device=device).topk(TOP_K)
    return x, ids, weights.to(dtype), torch.randn_like(x)


def module_results(module, implementation, x, ids, weights, dy):
    module.config._experts_implementation = implementation
    leaves = {"x": x.detach().requires_grad_(), "weights": weights.detach().requires_grad_()}
    y = module(leaves["x"], ids, leaves["weights"])
    leaves |= dict(module.named_parameters())
    return {"y": y.detach()} | dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), dy), strict=True))


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_gradients_and_generated_tokens_are_eager_s(family, device, calls):
    model, batch = tiny_model(family, device).train(), tiny_batch(device)
    expected = results(model, "eager", batch)
    text = model.eval().generate(**batch, max_new_tokens=4, do_sample=False)
    assert not calls
    assert_same(results(model.train(), "moelab", batch), expected)
    norm_outside = family == "ergo" and not experts_of(model)[0].has_post_expert_norm  # as in transformers 5.25
    assert calls == ["unfused_experts" if family in UNFUSED and not norm_outside else "routed_experts"] * 2
    usage = hf.usage(model)
    assert (len(usage.fused), len(usage.unfused)) == (calls.count("routed_experts"), calls.count("unfused_experts"))

    assert torch.equal(model.eval().generate(**batch, max_new_tokens=4, do_sample=False), text)
    assert len(calls) == 2 + 2 * 4
    model.train().gradient_checkpointing_enable()
    assert_same(results(model, "moelab", batch), expected)


@pytest.mark.parametrize("family", ["olmoe", "gpt_oss"])
def test_reentrant_checkpointing(family, device, calls):
    model, batch = tiny_model(family, device).train(), tiny_batch(device)
    expected = results(model, "eager", batch)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_same(results(model, "moelab", batch), expected)
    assert len(calls) == 4


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_on_the_experts_and_around_them(family, device, calls):
    model, batch = tiny_model(family, device), tiny_batch(device)
    targets = [f"experts.{name}" for name, weight in experts_of(model)[0].named_parameters() if weight.dim() == 3]
    linears = [name for name, module in model.named_modules() if type(module) is nn.Linear]
    config = peft.LoraConfig(r=2, target_modules=linears[:1], target_parameters=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, config).train()
    model.gradient_checkpointing_enable()
    expected = results(model, "eager", batch)
    assert sum("experts" in name for name in expected) == 2 * 2 * 2
    assert_same(results(model, "moelab", batch), expected)
    assert hf.usage(model).layers == 2
    assert calls

    torch.optim.SGD(model.parameters(), lr=0.1).step()  # a cached weight would now be stale
    assert_same(results(model, "moelab", batch), results(model, "eager", batch))


@pytest.mark.parametrize("family", LAYOUTS)
def test_every_layout_with_the_sentinels_of_expert_parallelism(family, backend, device, poisoned):
    hf.register(backend=backend)
    module = experts_of(tiny_model(family, device))[0]
    x, ids, weights, dy = module_inputs(module, device)
    away = (ids == 1) | (torch.arange(len(ids), device=device) == 0)[:, None]
    expected = module_results(module, "eager", x, ids, weights.masked_fill(away, 0), dy)
    expected["weights"] = expected["weights"].masked_fill(away, 0)
    actual = module_results(module, "moelab", x, ids.masked_fill(away, EXPERTS), weights.masked_fill(away, 0), dy)
    assert_same(actual, expected)
    assert not any(part.any() for part in (actual["y"][0], actual["x"][0], actual["weights"][away]))
    assert not actual["down_proj"][1].any()


@pytest.mark.parametrize("family", LAYOUTS)
@pytest.mark.parametrize("tokens", [0, 1])
def test_an_idle_rank_gets_zero_gradients(family, tokens, device, poisoned):
    module = experts_of(tiny_model(family, device))[0]
    x, ids, weights, dy = module_inputs(module, device, tokens=tokens)
    found = module_results(module, "moelab", x, torch.full_like(ids[:, :1], EXPERTS), weights[:, :1], dy)
    assert found["y"].shape == x.shape
    assert not any(tensor.any() for tensor in found.values())


@pytest.mark.parametrize("family", LAYOUTS)
def test_bfloat16_and_autocast_round_no_worse_than_eager(family, device):
    """On one module and without clamps, since any rounding tips some routers' near-ties and some clamps' gradients."""
    narrow = experts_of(tiny_model(family, device, torch.bfloat16))[0]
    narrow.limit = 1e3
    wide = copy.deepcopy(narrow).float()
    x, ids, weights, dy = inputs = module_inputs(narrow, device, torch.bfloat16, tokens=200)
    wide_inputs = x.float(), ids, weights.float(), dy.float()
    expected = module_results(wide, "eager", *wide_inputs)
    rounding = max(errors(module_results(narrow, "eager", *inputs), expected).values())
    for module, given in ((narrow, inputs), (wide, wide_inputs)):
        with torch.autocast(device.type, torch.bfloat16, enabled=module is wide):
            actual = module_results(module, "moelab", *given)
            with torch.no_grad():
                decoded = module(*(tensor[:1] for tensor in given[:3]))
        assert {tensor.dtype for tensor in (decoded, *actual.values())} == {given[0].dtype}
        assert errors(actual, expected)["y"] > 1e-4
        assert_same(actual, expected, 2 * rounding)
        assert relative_error(decoded, expected["y"][:1]) < 4 * rounding  # of one token, and so noisier


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_whole_model_trains_in_bfloat16(family, autocast, device):
    """Every token takes every expert, so no choice can tip."""
    settings, batch = {"num_experts_per_tok": EXPERTS, "swiglu_limit": 1e3}, tiny_batch(device, length=32)
    del batch["attention_mask"]
    model = tiny_model(family, device, torch.bfloat16, **settings).float().train()
    expected = results(model, "eager", batch)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        eager, actual = (results(model if autocast else model.bfloat16(), name, batch) for name in ("eager", "moelab"))
    assert_same(actual, expected, 2 * max(errors(eager, expected).values()))


def test_float32_tokens_meet_bfloat16_experts(device):
    module = experts_of(tiny_model("olmoe", device, torch.bfloat16, "moelab"))[0]
    x, ids, weights, _ = module_inputs(module, device, torch.bfloat16)
    torch.testing.assert_close(module(x.float(), ids, weights), module(x, ids, weights).float(), rtol=0, atol=0)


@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.usefixtures("fresh_compiler")
def test_compiles_whole(family, dynamic, device, monkeypatch):
    module = experts_of(tiny_model(family, device))[0]
    monkeypatch.undo()
    inputs = module_inputs(module, device)
    expected = module_results(module, "eager", *inputs)
    module.compile(fullgraph=True, dynamic=dynamic, backend="aot_eager")
    assert_same(module_results(module, "moelab", *inputs), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("family", LAYOUTS)
def test_the_host_never_waits(family, device):
    module = experts_of(tiny_model(family, device, torch.bfloat16))[0]
    inputs = module_inputs(module, device, torch.bfloat16)
    expected = module_results(module, "moelab", *inputs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = module_results(module, "moelab", *inputs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(actual["y"], expected["y"])


def test_weights_are_not_copied(device, monkeypatch):
    module, given = experts_of(tiny_model("mixtral", device, implementation="moelab"))[0], []
    monkeypatch.setattr(
        back_end, "routed_experts", lambda x, w1, w2, *_, **__: given.extend([w1.values, w2.values]) or x
    )
    module(*module_inputs(module, device)[:3])
    assert [weight.data_ptr() for weight in given] == [module.gate_up_proj.data_ptr(), module.down_proj.data_ptr()]


@pytest.mark.parametrize("gated", [False, True])
def test_an_activation_is_fused_only_as_what_it_computes(gated):
    functions = [ACT2FN[name] for name in ACT2FN if name != "xielu"] + [nn.GELU(), nn.GELU("tanh"), nn.functional.silu]
    z = torch.linspace(-20, 20, 400, dtype=torch.float64)
    names = [activation_name(function, gated=gated) for function in functions]
    assert set(names) == {None} | {name for name, activation in ACTIVATIONS.items() if activation.gated == gated}
    for function, name in zip(functions, names, strict=True):
        if name is not None:
            actual = ACTIVATIONS[name](torch.cat([z, z]) if gated else z)
            torch.testing.assert_close(actual, function(z) * (z if gated else 1), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("name", _CLAMPED)
def test_a_clamped_gate_is_fused_as_what_it_computes(name):
    paths = Path(transformers.__file__).parent.glob("models/*/modeling_*.py")
    if not (path := next((path for path in paths if f"class {name}(" in path.read_text(encoding="utf-8")), None)):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    module = nn.Module()
    module.__class__ = getattr(import_module(f"transformers.models.{path.parent.name}.{path.stem}"), name)
    limit, alpha, _ = _CLAMPED[name]
    vars(module).update({limit: 2.5} | ({alpha: 1.3} if alpha else {"act_fn": nn.SiLU()}))
    pre = 3 * torch.randn(50, 8, dtype=torch.float64)
    torch.testing.assert_close(find_activation(clamped_name(module))(pre), module._apply_gate(pre))
    setattr(module, limit, torch.tensor(2.5))
    assert clamped_name(module) is None


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v4"])
def test_a_patched_clamp_is_not_fused_away(family, device, calls, monkeypatch):
    module = experts_of(tiny_model(family, device))[0]
    monkeypatch.setattr(type(module), "_apply_gate", lambda self, pre: pre.unflatten(1, (2, -1)).prod(1))
    inputs = module_inputs(module, device)
    assert_same(module_results(module, "moelab", *inputs), module_results(module, "batched_mm", *inputs))
    assert calls == ["unfused_experts"]


@pytest.mark.parametrize("change", ["learned activation", "subclass", "own gate"])
def test_what_a_user_changes_is_not_fused_away(change, device, calls):
    class Shifted(nn.SiLU):
        def forward(self, z):
            return super().forward(z - 1)

    module = experts_of(tiny_model("mixtral", device))[0]
    if change == "own gate":
        module._apply_gate = lambda pre: pre.unflatten(1, (2, -1)).prod(1)
    else:
        module.act_fn = Shifted() if change == "subclass" else nn.PReLU(device=device)
    inputs = module_inputs(module, device)
    assert_same(module_results(module, "moelab", *inputs), module_results(module, "batched_mm", *inputs))
    assert calls == ["unfused_experts"]


class Packed(nn.Parameter):
    pass


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("down_proj", lambda w: nn.Parameter(w.to(torch.float8_e4m3fn)), "unquantised .* got torch.float8_e4m3fn"),
        ("down_proj", lambda w: nn.Parameter(w.to(torch.int8), requires_grad=False), "got torch.int8"),
        ("gate_up_proj", lambda w: Packed(w.detach()), "gate_up_proj must be a plain tensor, got Packed"),
        ("has_bias", lambda _: True, "gate_up_proj_bias must be a plain tensor, got NoneType"),
        ("is_concatenated", lambda _: False, "rows alternate"),
        ("has_shortcut", lambda _: True, "has_shortcut=True, which is newer"),
    ],
)
def test_what_it_cannot_compute_is_refused(name, change, message, monkeypatch):
    assert not back_end._NEWER_OPTIONS
    monkeypatch.setattr(back_end, "_NEWER_OPTIONS", {"has_shortcut": False})
    model = tiny_model("mixtral", implementation="moelab")
    module = experts_of(model)[1]
    setattr(module, name, change(getattr(module, name, None)))
    with pytest.raises(NotImplementedError, match=f"cannot compute MixtralExperts: .*{message}"):
        model(**tiny_batch())


@pytest.mark.parametrize("way", ["built", "loaded", "set", "set by name", "asked"])
def test_a_model_that_never_asks_is_reported_at_once(way, calls, tmp_path):
    model = tiny_model("jetmoe")
    model.save_pretrained(tmp_path)
    ways = {
        "built": lambda: tiny_model("jetmoe", implementation="moelab")(**tiny_batch()),
        "loaded": lambda: transformers.AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation="moelab"),
        "set": lambda: model.set_experts_implementation("moelab"),
        "set by name": lambda: model.set_experts_implementation({"": "moelab"}),
        "asked": lambda: hf.usage(model),
    }
    with pytest.warns(UserWarning, match="JetMoeForCausalLM: no layer uses moelab") as heard:
        ways[way]()
    assert sum("moelab" in str(each.message) for each in heard) == 1
    assert not calls


@pytest.mark.filterwarnings("error:.*moelab")
def test_a_part_without_experts_is_not_reported():
    class Whole(transformers.PreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.tower = tiny_model("jetmoe", implementation="moelab")
            self.text = tiny_model("mixtral", implementation="moelab")
            self.post_init()

    assert hf.usage(Whole(transformers.PreTrainedConfig())).layers == 2


@pytest.mark.parametrize("family", LAYOUTS)
def test_a_gate_s_empty_slot_gives_nothing(family, device):
    module = experts_of(tiny_model(family, device))[0]
    x, ids, weights, dy = module_inputs(module, device)
    empty = torch.arange(ids.numel(), device=device).view_as(ids) % 5 < 2
    expected = module_results(module, "eager", x, ids, weights * ~empty, dy)
    expected["weights"] *= ~empty
    assert_same(module_results(module, "moelab", x, ids.masked_fill(empty, -1), weights, dy), expected)


def test_usage_counts_layer_by_layer():
    model = tiny_model("mixtral")
    with pytest.warns(UserWarning, match="0 of 2 layers"):
        hf.usage(model)
    model.set_experts_implementation("moelab")
    assert str(hf.usage(model)) == "2 of 2 layers of experts use moelab, 2 of them fused"

    module = experts_of(model)[1]

    class Elsewhere(type(module)):
        pass

    module.__class__ = moe.use_experts_implementation(Elsewhere, experts_interface=moe.ExpertsInterface())
    assert hf.usage(model).other == ("model.layers.1.mlp.experts",)


def test_from_pretrained_keeps_names_and_layouts(tmp_path, calls):
    model, batch = tiny_model("qwen3_moe"), tiny_batch()
    copy.deepcopy(model).save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, experts_implementation="moelab")
    assert relative_error(loaded(**batch).logits, model(**batch).logits) < 1e-5
    assert len(calls) == 2
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_bad_arguments():
    with pytest.raises(ValueError, match="unknown backend 'fast'"):
        hf.register(backend="fast")
    with pytest.raises(TypeError, match="got str"):
        hf.usage("allenai/OLMoE-1B-7B-0924")


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match=r"moelab\[hf\]"):
        runpy.run_path(hf.__file__)


def test_a_norm_after_each_expert_on_every_release(device):
    """Muse Spark's method changed its name and arguments after transformers 5.25."""
    modeling = pytest.importorskip("transformers.models.muse_spark.modeling_muse_spark")
    config = modeling.MuseSparkTextConfig(moe_hidden_size=32, moe_intermediate_size=24, num_local_experts=EXPERTS)
    [kind] = [kind for name, kind in vars(modeling).items() if name.startswith("Muse") and name.endswith("Experts")]
    experts, found = kind(config).to(device), []
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    weights, ids = torch.rand(7, EXPERTS, device=device).topk(TOP_K)
    x = torch.randn(7, 32, device=device)
    for config._experts_implementation in ("eager", "moelab"):
        found.append(experts(x, ids, weights))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-5)


def test_usage_sees_through_a_subclass_only_if_it_calls_its_parent():
    model = tiny_model("mixtral", implementation="moelab")
    first, second = experts_of(model)

    class Calling(type(first)):
        def forward(self, *routes):
            return 2 * super().forward(*routes)

    class Replacing(type(first)):
        def forward(self, x, *routes):
            return x

    first.__class__, second.__class__ = Calling, Replacing
    found = hf.usage(model)
    assert (found.fused, found.other) == (("model.layers.0.mlp.experts",), ("model.layers.1.mlp.experts",))
