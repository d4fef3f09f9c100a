"""moelab in transformers models: its kernels for their experts, upcycling, and recording their routing."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError("moelab.hf needs transformers: install the extra moelab[hf]", name="transformers")

from moelab.hf.experts import register, usage
from moelab.hf.loading import load, load_weights
from moelab.hf.recording import record, replay
from moelab.hf.saving import extend_transformers
from moelab.hf.upcycling import upcycle

__all__ = ["load", "load_weights", "record", "register", "replay", "upcycle", "usage"]

extend_transformers()
