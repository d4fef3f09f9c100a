"""The trainer, in the order of reading.

model       the decoder, and how it starts
batches     which windows make a step's batch
step        the optimiser, its schedule, and one step, compiled and replayed from a CUDA graph
loop        `train`: the steps, their record, and when to save
evaluate    the held-out loss; `causal` and `quantization` add to it
checkpoint  saving and resuming
team        the same step on several processes
speed       tokens a second and MFU
capture     whether a graph can replay the user's code
"""

from moelab.lab.train.loop import train
from moelab.lab.train.model import LanguageModel

__all__ = ["LanguageModel", "train"]
