"""Loads from real routing: that of a trace, of Granite, or of a trained lab model."""

import re
import warnings
from dataclasses import replace
from pathlib import Path

import torch

from moelab import traces
from moelab.checks import check_choice
from moelab.lab.bench import granite
from moelab.lab.bench.cases import SHAPES
from moelab.lab.bench.loads import BALANCED, SKEWED, Load
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus, large, load_corpus
from moelab.lab.devices import autocast, selected
from moelab.lab.sweep import run_key
from moelab.lab.train import checkpoint, train
from moelab.lab.train.evaluate import pick_windows
from moelab.lab.train.model import LanguageModel

_CHECKPOINT = "checkpoint.pt"
_TOKENS = 16384
_WIDE = Config(dim=256, heads=4, hidden_dim=256, context=128, batch=64, steps=200, learning_rate=3e-3, eval_windows=64)
# A short run and its vocabulary. They are the benchmark's own, so its loads stay when a profile's model changes.
_SHORT_RUNS = {
    "smoke": (Config(dim=16, layers=1, hidden_dim=16, context=16, batch=4, steps=1, eval_windows=1), 256),
    "cpu": (Config(layers=1, hidden_dim=32, steps=30, learning_rate=0.02, eval_windows=16), 512),
    "gpu": (_WIDE.with_recipe("classic"), 2048),
}


def find_load(
    text: str,
    device: torch.device,
    source: str | None = None,
    text_field: str = "text",
    tokenizer: str | None = None,
    widths: tuple[int, int] | None = None,
) -> Load:
    """A load by its name, a trace's as `folder` or `folder:layer`, or that of a run trained on the corpus `source`.

    `widths` are for a trace that does not hold its own.
    """
    for load in (BALANCED, SKEWED):
        if text == load.name:
            return load
    if not checkpoint.exists(path := Path(text, _CHECKPOINT)):
        folder, _, layer = (text, "", "") if Path(text).is_dir() else text.rpartition(":")
        if folder and any(Path(folder).glob("*.parquet")):
            return _traced(folder, layer, widths)
        if found := re.fullmatch(rf"{granite.NAME}(?::(\d+))?", text):
            return granite.load(int(found[1]) if found[1] else None)
        raise ValueError(
            "a load is balanced, skewed, granite or a folder that holds a trace or a run of moelab train, "
            f"but there is no trace at {text} and no {path}"
        )
    trained_on = checkpoint.load(path)["run"]["corpus"]
    if source is None:
        source = next((each for each, (name, _) in large.CORPORA.items() if name == trained_on["name"]), None)
    corpus = load_corpus(source, vocab_size=trained_on["vocab_size"], text_field=text_field, tokenizer=tokenizer)
    return _recorded(path, corpus, device, _TOKENS)


def short_run_load(
    size: str, shape: str, tokens: int, source: str | None, text_field: str, cache: Path, device: torch.device
) -> Load:
    """Train a small model briefly with the E and K of `shape`, unless `cache` has it, and record its routing."""
    check_choice("shape", shape, SHAPES)
    (*_, num_experts, top_k), (config, vocab_size) = SHAPES[shape], _SHORT_RUNS[size]
    config = replace(config, num_experts=num_experts, top_k=top_k)
    corpus = load_corpus(source, vocab_size=vocab_size, text_field=text_field)
    path = cache / run_key(config, corpus, device) / _CHECKPOINT
    train(config, corpus, device=device, checkpoint=path, progress=False)
    return _recorded(path, corpus, device, tokens)


def _traced(folder: str, layer: str, widths: tuple[int, int] | None) -> Load:
    """The choices before capacity of the last tokens of `layer`, a number or a name; by default of the last layer."""
    trace = traces.load(folder)
    wanted = int(layer) if layer.isdecimal() else layer or len(trace.layers) - 1
    name, ids, num_experts = f"{trace.path.name}:{layer}".removesuffix(":"), None, 0
    for rows in trace.select(layer=wanted).batches():
        chosen, num_experts = torch.from_numpy(rows.chosen), trace.layers[rows.layer[0]].num_experts
        widths = trace.widths[rows.layer[0]] or widths
        if ((chosen < 0) | (chosen >= num_experts)).any() or (ids is not None and ids.shape[1] != chosen.shape[1]):
            raise ValueError(
                f"the benchmark gives every token the same number of real experts, but layer {wanted} of {folder} "
                "does not"
            )
        ids = (chosen if ids is None else torch.cat([ids, chosen]))[-_TOKENS:]
    if ids is None:
        raise ValueError(f"the trace {folder} has no rows of layer {wanted}")
    if widths is None:
        warnings.warn(
            f"the trace {folder} does not say how wide its experts are, so it runs at the widths of another model with "
            f"{num_experts} experts; give its own as --widths DIM HIDDEN_DIM, or record it again",
            stacklevel=3,
        )
    return Load.replaying(name, ids, num_experts, widths)


@torch.no_grad()
def _recorded(path: Path, corpus: Corpus, device: torch.device, tokens: int) -> Load:
    """The ids that the last layer gives to about so many `tokens` of held-out text."""
    saved = checkpoint.load(path)
    config, trained_on = Config.from_json(saved["run"]["config"]), saved["run"]["corpus"]
    if config.dense or config.factories():  # building the user's parts would run code that a file names
        kind = "is dense" if config.dense else "has the {} {}".format(*next(iter(config.factories().items())))
        raise ValueError(f"only a preset's routing can be recorded, but the model in {path.parent} {kind}")
    if trained_on["fingerprint"] != corpus.fingerprint:
        raise ValueError(
            f"{path.parent} was trained on {trained_on['name']}, not on this {corpus.name}; give its corpus"
        )
    config = replace(config, backend="auto", eval_windows=-(-tokens // config.context))
    model = LanguageModel(config, corpus.vocab_size).to(device).eval()
    checkpoint.restore(path, saved, model)
    windows = pick_windows(corpus.windows("held_out", config.context), config, device)[:, :-1]
    with selected(device), autocast(device):
        ids = [model.features(batch)[1][-1].experts for batch in windows.split(config.batch // config.accumulation)]
    return Load.replaying("recorded", torch.cat(ids), config.num_experts)
