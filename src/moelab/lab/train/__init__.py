"""The trainer."""

from moelab.lab.train.loop import train

__all__ = ["train"]
