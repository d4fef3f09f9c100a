"""The notebooks' figures."""

from moelab.lab.study.plots.gates import loss_and_balance, trade_off
from moelab.lab.study.plots.ranks import by_budget, rank_load
from moelab.lab.study.plots.runs import by_arm, by_setting, curves, load_over_time
from moelab.lab.study.plots.schemes import scheme_errors
from moelab.lab.study.plots.speed import eight_bit_speed, latency, over_baseline, roofline, routing_speed, throughput

__all__ = [
    "by_arm",
    "by_budget",
    "by_setting",
    "curves",
    "eight_bit_speed",
    "latency",
    "load_over_time",
    "loss_and_balance",
    "over_baseline",
    "rank_load",
    "roofline",
    "routing_speed",
    "scheme_errors",
    "throughput",
    "trade_off",
]
