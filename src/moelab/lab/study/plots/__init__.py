"""The notebooks' figures."""

from moelab.lab.study.plots.gates import loss_and_balance, trade_off
from moelab.lab.study.plots.ranks import by_budget, rank_load
from moelab.lab.study.plots.runs import by_arm, by_setting, curves, load_over_time
from moelab.lab.study.plots.speed import latency, throughput

__all__ = [
    "by_arm",
    "by_budget",
    "by_setting",
    "curves",
    "latency",
    "load_over_time",
    "loss_and_balance",
    "rank_load",
    "throughput",
    "trade_off",
]
