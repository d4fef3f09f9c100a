import copy
import pickle

import numpy as np
import pytest
import torch
from hf_families import DIM, EXPERTS, FAMILIES, VOCAB, experts_of, tiny_batch, tiny_model
from torch import nn
from torch.nn.attention.flex_attention import create_block_mask
from transformers import DynamicCache, StoppingCriteria

import moelab
from moelab.hf import record, replay
from moelab.hf.batches import shown_batch

pytestmark = pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable` is deprecated")


def assert_same_routing(rows, wanted):
    for name in ("token", "position", "experts", "chosen"):
        np.testing.assert_array_equal(getattr(rows, name), getattr(wanted, name), err_msg=name)
    np.testing.assert_allclose(rows.weights, wanted.weights, rtol=1e-3, atol=1e-5)


def assert_as_if_alone(model, trace, texts, tmp_path):
    """Sequence n of `trace` is routed as `texts[n]` is in a plain pass of its own, with no padding and no cache."""
    with torch.no_grad(), record(model, tmp_path / "alone") as alone:
        for text in texts:
            model(text[None], use_cache=False)
    assert len(trace) == 2 * sum(map(len, texts))
    for sequence, text in enumerate(texts):
        for layer in range(2):
            rows, wanted = (each.select(layer=layer, sequence=sequence).read() for each in (trace, alone.trace))
            assert (wanted.token.tolist(), wanted.position.tolist()) == (text.tolist(), list(range(len(text))))
            assert_same_routing(rows, wanted)


def untouched(model):
    hooks = [(module._forward_hooks, module._forward_pre_hooks) for module in model.modules()]
    shadows = {"generate", "_get_stopping_criteria", "__getstate__"}
    return not any(map(any, hooks)) and not any(shadows & set(vars(module)) for module in model.modules())


def gradients(model, batch):
    model.zero_grad()
    torch.manual_seed(1)
    output = model(**batch, labels=batch["input_ids"], use_cache=False)
    output.loss.backward()
    grads = {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}
    return {"logits": output.logits.detach(), "next random": torch.rand(2, device=model.device), **grads}


def routers_of(model):
    names = [name for name, module in model.named_modules() if module in experts_of(model)]
    blocks = [model.get_submodule(name.rpartition(".")[0]) for name in names]
    return [getattr(block, "gate", None) or block.router for block in blocks]


def negate_routers(model):
    """They then choose what they liked least."""
    for router in routers_of(model):
        for parameter in router.parameters():
            parameter.data.neg_()


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_is_recorded_and_replayed_in_every_family(family, device, tmp_path):
    model, batch = tiny_model(family, device), tiny_batch(device, length=5)
    with record(model, tmp_path / "trace") as recorder:
        text = model.generate(**batch, max_new_tokens=3)
    assert untouched(model)
    assert [layer.num_experts for layer in recorder.trace.layers] == [EXPERTS] * 2
    assert recorder.trace.select(layer=1, sequence=1).read().phase.tolist() == ["prefill"] * 3 + ["decoding"] * 2
    assert_as_if_alone(model, recorder.trace, [text[0, :-1], text[1, 2:-1]], tmp_path)

    prefill = recorder.trace.select(phase="prefill")
    with torch.no_grad():
        logits = model(**batch).logits
        with replay(model, prefill):
            assert torch.equal(model(**batch).logits, logits)
        negate_routers(model)
        with record(model, tmp_path / "again") as again:
            model(**batch)
            with replay(model, prefill):
                model(**batch)
    assert not np.array_equal(again.trace.select(call=0).read().chosen, prefill.read().chosen)
    np.testing.assert_array_equal(again.trace.select(call=1).read().chosen, prefill.read().chosen)
    assert untouched(model)


def test_choices_under_a_bias_are_not_the_top_logits(device, tmp_path):
    model = tiny_model("deepseek_v3", device)
    for router in routers_of(model):
        router.e_score_correction_bias.copy_(torch.tensor([0, 0, 9, 9]))
    with record(model, tmp_path) as recorder:
        model(**tiny_batch(device))
    assert np.sort(recorder.trace.read().experts).tolist() == [[2, 3]] * 24


def test_identity_experts_add_no_load(device, tmp_path):
    model, seen = tiny_model("longcat_flash", device), []
    routers_of(model)[0].register_forward_hook(lambda *call: seen.extend(call[-1][-2:]))
    with torch.no_grad(), record(model, tmp_path) as recorder:
        model(tiny_batch(device)["input_ids"])
    (weights, ids), rows = (tensor.cpu().numpy() for tensor in seen), recorder.trace.select(layer=0).read()
    assert recorder.trace.layers[0].identity_experts == 2
    assert 0 < (ids >= EXPERTS).mean() < 1
    np.testing.assert_array_equal(rows.chosen, ids)
    np.testing.assert_array_equal(rows.experts, np.where(ids < EXPERTS, ids, -1))
    np.testing.assert_allclose(rows.identity_weight, (weights * (ids >= EXPERTS)).sum(1), rtol=1e-6)


@pytest.mark.parametrize(("reentrant", "implementation"), [(None, "eager"), (False, "moelab"), (True, "moelab")])
def test_training_is_unchanged_and_counted_once(reentrant, implementation, device, tmp_path):
    moelab.hf.register()
    model, batch = (
        tiny_model("mixtral", device, implementation=implementation, attention_dropout=0.1),
        tiny_batch(device),
    )
    model.train().set_attn_implementation("eager")  # whose backward pass repeats bit for bit
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    plain = gradients(model, batch)
    with record(model, tmp_path) as recorder:
        torch.testing.assert_close(gradients(model, batch), plain, rtol=0, atol=0)
    assert (len(recorder.trace), recorder.trace.phases) == (24, ("training",))


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_replay_trains_the_router_also_through_recomputation(reentrant, device, tmp_path):
    model, batch = tiny_model("mixtral", device).train(), tiny_batch(device)
    with record(model, tmp_path):
        recorded = gradients(model, batch)
    with replay(model, tmp_path):
        torch.testing.assert_close(gradients(model, batch), recorded)
    negate_routers(model)
    with replay(model, tmp_path):
        forced = gradients(model, batch)
    assert not torch.allclose(gradients(model, batch)["logits"], forced["logits"])
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    with replay(model, tmp_path):
        torch.testing.assert_close(gradients(model, batch), forced)


class OwnRouter(nn.Module):
    def __init__(self, choose):
        super().__init__()
        self.choose = choose

    def forward(self, x):
        return None, *self.choose(torch.tensor([0.1, 0.2, 0.3, 0.4], device=x.device).expand(len(x), -1))


@pytest.mark.parametrize(
    ("choose", "message"),
    [
        (lambda scores: (scores[:, 2:], scores.argsort()[:, 2:]), "its ids are not a top-2 of scores"),
        (lambda scores: (scores * (scores > 0.25)).topk(2), "no weight to an expert that it would not choose"),
    ],
)
def test_a_router_that_cannot_be_overruled_is_refused(choose, message, device, tmp_path):
    model, batch = tiny_model("mixtral", device), tiny_batch(device)
    with record(model, tmp_path):
        model(**batch)
    model.model.layers[1].mlp.gate = OwnRouter(choose)
    with pytest.raises(ValueError, match=rf"layers\.1\.mlp\.experts .*{message}"), replay(model, tmp_path):
        model(**batch)
    assert not torch.overrides._get_current_function_mode_stack()


@pytest.mark.parametrize(
    ("attention", "window", "options"),
    [
        ("sdpa", None, {"cache_implementation": "static"}),
        ("eager", 3, {"cache_implementation": "static"}),
        ("sdpa", None, {"use_cache": False}),
        ("sdpa", None, {"prefill_chunk_size": 3}),
    ],
)
def test_other_ways_to_generate_give_the_same_rows(attention, window, options, device, tmp_path):
    model, batch = tiny_model("mixtral", device, sliding_window=window), tiny_batch(device, length=5)
    model.set_attn_implementation(attention)
    with record(model, tmp_path / "trace") as recorder:
        text = model.generate(**batch, max_new_tokens=4, **options)
    assert len(recorder.trace.select(phase="decoding")) == 2 * 2 * 3
    assert_as_if_alone(model, recorder.trace, [text[0, :-1], text[1, 2:-1]], tmp_path)


class StopsFirstRow(StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return torch.tensor([input_ids.shape[1] == 9, False], device=input_ids.device)


@pytest.mark.parametrize("stop", ["end token", "criterion", "criterion without padding"])
def test_a_finished_sequence_leaves_the_trace(stop, device, tmp_path):
    model, batch = tiny_model("mixtral", device), tiny_batch(device)
    free = model.generate(**batch, max_new_tokens=5)
    end = free[0, 8].item()
    assert end not in [free[0, 7], *free[1, 7:]]
    options = {"eos_token_id": {"end token": end, "criterion": VOCAB}.get(stop)}
    options["stopping_criteria"] = [] if stop == "end token" else [StopsFirstRow()]
    with record(model, tmp_path / "trace") as recorder:
        text = model.generate(**batch, max_new_tokens=5, **options)
    assert torch.equal(text, model.generate(**batch, max_new_tokens=5, **options))
    first = text[0, :-1] if stop == "criterion without padding" else text[0, :8]
    assert_as_if_alone(model, recorder.trace, [first, text[1, 2:-1]], tmp_path)
    with replay(model, recorder.trace):
        assert torch.equal(model.generate(**batch, max_new_tokens=5, **options), text)


def test_sampling_is_unchanged_and_each_sample_has_its_prompts_domain(device, tmp_path):
    model, batch = tiny_model("mixtral", device), tiny_batch(device)

    def sample():
        torch.manual_seed(1)
        return model.generate(**batch, max_new_tokens=2, do_sample=True, num_return_sequences=2)

    with record(model, tmp_path) as recorder:
        recorder.label(domain=["a", "b"])
        text = sample()
    assert torch.equal(text, sample())
    rows = recorder.trace.select(layer=0, phase="decoding").read()
    assert (rows.domain.tolist(), rows.token.tolist()) == (["a", "a", "b", "b"], text[:, 7].tolist())


def test_searches_that_discard_tokens_say_so(device, tmp_path):
    model, batch = tiny_model("mixtral", device), tiny_batch(device)
    with pytest.warns(UserWarning, match="beam search"), record(model, tmp_path / "beams") as recorder:
        model.generate(**batch, max_new_tokens=3, num_beams=2)
    rows = recorder.trace.select(layer=0, phase="decoding").read()
    assert (rows.sequence.tolist(), rows.position.tolist()) == (list(range(4, 12)), [7, 7, 5, 5, 8, 8, 6, 6])
    with pytest.warns(UserWarning, match="rejected draft tokens"), record(model, tmp_path / "drafts"):
        model.generate(batch["input_ids"][:1].repeat(1, 2), max_new_tokens=3, prompt_lookup_num_tokens=2)


def test_generation_without_a_cache_is_not_replayed(device, tmp_path):
    model, options = tiny_model("mixtral", device), tiny_batch(device) | {"max_new_tokens": 2, "use_cache": False}
    with record(model, tmp_path):
        model.generate(**options)
    with pytest.raises(ValueError, match="without a cache"), replay(model, tmp_path):
        model.generate(**options)
    assert untouched(model)


def test_a_decoding_loop_of_ones_own_follows_each_cache(device, tmp_path):
    model, ids = tiny_model("mixtral", device), tiny_batch(device)["input_ids"]
    with torch.no_grad(), record(model, tmp_path / "trace") as recorder:
        outputs = [model(row[None, :4], use_cache=True) for row in ids]
        for row, output in zip(ids, outputs, strict=True):
            name = "cache" if "cache" in output else "past_key_values"
            model(row[None, 4:], **{name: output[name]})
    assert len(recorder.trace.select(phase="decoding")) == 2 * 2 * 3
    assert_as_if_alone(model, recorder.trace, ids, tmp_path)


@pytest.mark.parametrize("form", ["positional", "embeds", "bool 4D", "additive 4D"])
def test_padding_is_left_out_however_the_call_shows_it(form, device, tmp_path):
    model = tiny_model("mixtral", device)
    ids, mask = tiny_batch(device).values()
    sees = (mask.bool()[:, None, None] & torch.ones(7, 7, dtype=torch.bool, device=device).tril()).contiguous()
    with torch.no_grad(), record(model, tmp_path / "trace") as recorder:
        if form == "positional":
            model.model(ids, mask)
        elif form == "embeds":
            recorder.label(tokens=ids)
            model(inputs_embeds=model.get_input_embeddings()(ids), attention_mask=mask)
        else:
            model(ids, attention_mask=sees if form == "bool 4D" else torch.where(sees, 0, torch.finfo().min))
    assert_as_if_alone(model, recorder.trace, [ids[0], ids[1, 2:]], tmp_path)


def test_padding_is_read_from_a_block_mask(device):
    ids, mask = tiny_batch(device).values()
    blocks = create_block_mask(lambda row, _, query, key: (key <= query) & (mask[row, key] > 0), 2, 1, 7, 7, device)
    assert torch.equal(shown_batch({"input_ids": ids, "attention_mask": blocks}, past=0).mask, mask > 0)


def test_a_packed_row_has_the_positions_that_it_was_given(device, tmp_path):
    model, positions = tiny_model("mixtral", device, torch.bfloat16), [0, 1, 2, 0, 1, 2, 3]
    with record(model, tmp_path) as recorder:
        model(tiny_batch(device)["input_ids"], position_ids=torch.tensor([positions], device=device))
    assert recorder.trace.select(layer=0).read().position.tolist() == positions * 2


class Swapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = moelab.MoE(DIM, 8, 3)

    def forward(self, x):
        return self.layer(x).output


def test_moelab_layers_in_a_model_are_recorded_beside_its_own(device, tmp_path):
    model, batch = tiny_model("mixtral"), tiny_batch(device)
    model.model.layers[0].mlp = Swapped()
    with record(model.to(device).eval(), tmp_path / "trace") as recorder:
        text = model.generate(**batch, max_new_tokens=2)
    assert [layer.num_experts for layer in recorder.trace.layers] == [3, EXPERTS]
    assert_as_if_alone(model, recorder.trace, [text[0, :-1], text[1, 2:-1]], tmp_path)


def test_a_peft_model_is_recorded_and_replayed(device, tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=[], target_parameters=["experts.down_proj"])
    model, batch = peft.get_peft_model(tiny_model("mixtral", device), config).eval(), tiny_batch(device)
    with record(model, tmp_path / "trace") as recorder:
        text = model.generate(**batch, max_new_tokens=2)
    assert_as_if_alone(model, recorder.trace, [text[0, :-1], text[1, 2:-1]], tmp_path)
    for layer in model.get_base_model().model.layers:
        layer.mlp.gate.weight.data.neg_()
    with record(model, tmp_path / "again") as again, replay(model, recorder.trace):
        model(**batch)
    np.testing.assert_array_equal(again.trace.read().experts, recorder.trace.select(call=0).read().experts)


@pytest.mark.parametrize("saved", ["mlp", "experts", "swapped"])
def test_a_layer_that_peft_saves_is_one_layer_whichever_version_runs(saved, device, tmp_path):
    peft = pytest.importorskip("peft")
    base, batch = tiny_model("mixtral"), tiny_batch(device)
    if saved == "swapped":
        base.model.layers[0].mlp, saved = Swapped(), "mlp"
    with record(base.to(device).eval(), tmp_path / "base") as plain:
        base(**batch)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=[saved])).eval()
    for name, parameter in model.named_parameters():
        if "modules_to_save" in name:
            parameter.data.mul_(-50 if "down_proj" in name else -1)

    def run():
        model(**batch)
        with model.disable_adapter():
            model(**batch)

    with record(model, tmp_path / "trace") as recorder:
        run()
    trace = recorder.trace
    assert [layer.name for layer in trace.layers] == [f"base_model.model.{layer.name}" for layer in plain.trace.layers]
    assert [[len(rows) for rows in call.values()] for call in trace.calls()] == [[12, 12]] * 2
    assert_same_routing(trace.select(call=1).read(), plain.trace.read())
    assert not np.array_equal(trace.select(call=0).read().experts, plain.trace.read().experts)
    model.get_input_embeddings().weight.data.neg_()
    with record(model, tmp_path / "again") as again, replay(model, trace):
        run()
    np.testing.assert_array_equal(again.trace.read().experts, trace.read().experts)


def test_text_after_a_tuned_prefix_is_a_prompt(device, tmp_path):
    peft = pytest.importorskip("peft")
    config, batch = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3), tiny_batch(device)
    model = peft.get_peft_model(tiny_model("mixtral", device), config).to(device).eval()
    with record(model, tmp_path) as recorder:
        model(**batch)
        model.generate(**batch, max_new_tokens=2)
    calls = [call[0] for call in recorder.trace.calls()]
    assert [set(rows.phase) for rows in calls] == [{"prefill"}, {"prefill"}, {"decoding"}]
    assert calls[0].position.tolist() == calls[1].position.tolist() == [*range(3, 10), *range(3, 8)]


@pytest.mark.parametrize(("new", "phase"), [(1, "decoding"), (3, "prefill")])
def test_a_cache_from_before_the_block_is_followed_by_a_step_or_a_prompt(new, phase, device, tmp_path):
    model, ids, cache = tiny_model("mixtral", device), tiny_batch(device)["input_ids"], DynamicCache()
    model(ids[:, :4], None, None, cache)  # its keyword differs between releases
    with record(model, tmp_path) as recorder:
        model(ids[:, 4 : 4 + new], None, None, cache)
    assert (recorder.trace.phases, recorder.trace.read().position.min()) == ((phase,), 4)


def test_a_labels_mask_only_picks_from_the_rows(device, tmp_path):
    model, batch = tiny_model("mixtral", device), tiny_batch(device)
    with record(model, tmp_path) as recorder:
        model(**batch)
        recorder.label(mask=torch.tensor([1, 0, 0, 0, 1, 1, 1]).bool().expand(2, 7))
        model(**batch)
    whole, picked = (call[1] for call in recorder.trace.calls())
    assert picked.position.tolist() == [0, 4, 5, 6, 2, 3, 4]
    assert_same_routing(picked, whole[np.array([0, 4, 5, 6, 9, 10, 11])])


def test_copies_made_in_a_block_are_ordinary_models(device, tmp_path):
    model, options = tiny_model("mixtral", device), tiny_batch(device) | {"max_new_tokens": 2}
    with record(model, tmp_path / "trace") as recorder:
        text = model.generate(**options)
    with record(model, tmp_path / "again") as again, replay(model, recorder.trace):
        copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
        model.lm_head.weight.data.neg_()
        for each in copies:
            assert untouched(each)
            assert torch.equal(each.generate(**options), text)
        assert not torch.equal(model.generate(**options | {"max_new_tokens": 1}), text[:, :-1])
    assert len(again.trace) == 24
    assert untouched(model)


def test_a_model_whose_experts_cannot_be_seen_is_refused(tmp_path):
    with pytest.raises(ValueError, match="JetMoeForCausalLM has no layer to record"):
        record(tiny_model("jetmoe"), tmp_path)


@pytest.fixture
def second_of_two_ranks(device, monkeypatch):
    """Its collectives do nothing, which changes the layers' inputs but not how they are routed."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    if device.type != "cpu":
        pytest.skip("transformers would look for a second GPU")
    for name, value in {"RANK": "1", "LOCAL_RANK": "1", "WORLD_SIZE": "2"}.items():
        monkeypatch.setenv(name, value)
    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield
    torch.distributed.destroy_process_group()


def test_an_expert_parallel_rank_records_global_ids(request, tmp_path):
    from transformers.distributed import DistributedConfig

    whole, newer = tiny_model("qwen3_moe"), "ep_size" in DistributedConfig.__dataclass_fields__
    whole.save_pretrained(tmp_path / "model")
    request.getfixturevalue("second_of_two_ranks")
    config = DistributedConfig(tp_size=2, **({"ep_size": 2} if newer else {"enable_expert_parallel": True}))
    model, inputs = type(whole).from_pretrained(tmp_path / "model", distributed_config=config), []
    routers_of(model)[0].register_forward_pre_hook(lambda _, args: inputs.extend(args))
    with torch.no_grad(), record(model, tmp_path / "trace") as recorder:
        model(tiny_batch()["input_ids"])
    ids, rows = routers_of(whole)[0](*inputs)[-1], recorder.trace.select(layer=0).read()
    assert (recorder.trace.layers[0].num_experts, recorder.trace.ranks) == (EXPERTS, (1,))
    assert 0 < (ids >= 2).sum() < ids.numel()
    np.testing.assert_array_equal(rows.experts, ids if newer else torch.where(ids >= 2, ids, -1))
    np.testing.assert_array_equal(rows.weights > 0, rows.experts >= 0)
