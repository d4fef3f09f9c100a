"""A transformers model that reads the probe once."""

import shutil
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from moelab import hf
from moelab.lab.config import Config
from moelab.lab.corpus import Corpus
from moelab.lab.devices import compute_dtype
from moelab.lab.provenance import result_key
from moelab.lab.sources import digest
from moelab.lab.tracing import findings
from moelab.lab.tracing.probe import pick_probe

import transformers  # isort: skip  # after moelab.hf, whose error names the extra


@dataclass(frozen=True)
class Case:
    """`run` names the trace's folder in the cache, and changes with the model's version, the text and the code."""

    arm: str
    run: str
    layer: int


class Experiment:
    """As `trained.Experiment`, for a hub name or a folder. Code that comes with a model is never run."""

    def __init__(
        self, model: str, config: Config, corpus: Corpus, cache: Path, device: torch.device, *, layer: int = -1
    ) -> None:
        if not isinstance(model, str):
            raise TypeError(f"model must be a name on the hub or a folder, got {model!r}")
        probe, folder = pick_probe(corpus, config), Path(model).expanduser()
        self.texts = [corpus.decode(window).strip("\ufffd") for window in probe.tokens]
        self.domains, self.cache = probe.domains, cache
        self.source = str(folder) if folder.is_dir() else model
        settings = transformers.AutoConfig.from_pretrained(self.source, trust_remote_code=False)
        if folder.is_dir():
            files = [(file.name, file.stat()) for file in sorted(folder.iterdir()) if file.is_file()]
            name, version = folder.resolve().name, digest([(file, at.st_size, at.st_ctime_ns) for file, at in files])
        else:
            name, version = model, getattr(settings, "_commit_hash", "")
        key = result_key(
            [name, version, transformers.__version__, self.texts, self.domains], device, modules=[__name__]
        )
        self.cases = [Case(name, key, layer)]

    @torch.no_grad()
    def pretrained_rows(self, case: Case, device: torch.device) -> Iterator[dict[str, Any]]:
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            self.source, dtype=compute_dtype(device), trust_remote_code=False
        )
        if (path := self.cache / case.run).exists():
            shutil.rmtree(path)
        # One text at a time, since not every tokenizer can pad.
        with hf.record(model.to(device).eval(), path) as recorder:
            for text, domain in zip(self.texts, self.domains, strict=True):
                if not (ids := tokenizer.encode(text)):
                    raise ValueError(
                        f"the tokenizer of {case.arm} makes no tokens of {text[:40]!r}; are its files there?"
                    )
                recorder.label(domain=domain)
                model(input_ids=torch.tensor([ids], device=device), use_cache=False)
        decode: Callable[..., Any] = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
        yield findings.of_model(recorder.trace, decode, case.layer)
