"""`chunk_tokens` reaches every kind of experts."""

from unittest.mock import Mock

import pytest
import torch
from oracle import relative_error

import moelab
from moelab.layers import experts, quantized
from moelab.ops import experts as fused

CALLS = {"fused": (fused, "in_chunks"), "sparse": (experts, "in_chunks"), "int8": (fused, "in_chunks")}


def build(kind, gate, device, **options):
    torch.manual_seed(0)
    layer = moelab.MoE(32, 48, 16, gate, 2, block_size=64 if kind == "sparse" else None, **options).to(device)
    return quantized.quantize(layer) if kind == "int8" else layer


@pytest.mark.parametrize("gate", ["topk", "llama4", "expert_choice"])
@pytest.mark.parametrize("kind", CALLS)
def test_inference_in_chunks_equals_inference_at_once(kind, gate, device, monkeypatch):
    whole, chunked = build(kind, gate, device), build(kind, gate, device, chunk_tokens=10)
    x, mask = torch.randn(2, 12, 32, device=device), torch.rand(2, 12, device=device) > 0.2
    monkeypatch.setattr(*CALLS[kind], spy := Mock(wraps=getattr(*CALLS[kind])))
    with torch.no_grad():
        assert relative_error(chunked(x, mask).output, whole(x, mask).output) <= 1e-5
    assert [call.args[-1] for call in spy.call_args_list] == [10]


@pytest.mark.parametrize("kind", ["fused", "sparse"])
def test_training_takes_all_tokens_at_once(kind, device):
    layers, x = [build(kind, "topk", device, chunk_tokens=n) for n in (None, 10)], torch.randn(24, 32, device=device)
    for layer in layers:
        layer.gate.requires_grad_(False)
        layer(x).output.square().sum().backward()
    assert torch.equal(*(layer.experts.w1.grad for layer in layers))


def test_the_setting_is_checked_and_shown():
    assert "chunk_tokens=10" in repr(moelab.MoE(8, 8, 4, chunk_tokens=10))
    with pytest.raises(ValueError, match="chunk_tokens must be at least 1, got 0"):
        moelab.MoE(8, 8, 4, chunk_tokens=0)
