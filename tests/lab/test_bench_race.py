"""Taking turns, on a clock that the calls themselves move."""

import time

import pytest
import torch

from moelab.lab.bench import timing
from moelab.lab.bench.race import Entry, raced

CPU = torch.device("cpu")


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    return now


def entry(name, call, **options):
    return Entry({"contender": name, "mode": "eager"}, call, **options)


def test_a_drift_hits_all_alike_and_shows_as_spread(clock):
    def call():
        clock[0] += 0.001 * (1 + clock[0])

    first, second = raced([entry("a", call), entry("b", call)], 0.3, CPU)
    gap = abs(first["ms"] / second["ms"] - 1)
    assert gap < 0.15 < 0.3 < min(first["spread"], second["spread"])


def test_a_time_is_that_of_one_call_of_the_rotation(clock):
    def call():
        clock[0] += 0.008

    (row,) = raced([entry("a", call, calls=8, flops=10**9)], 0.05, CPU)
    assert [row[key] for key in ("ms", "tflops", "spread")] == pytest.approx([1, 1, 0], abs=1e-6)


def test_only_a_peer_may_fail_in_a_later_round(clock):
    def steady():
        clock[0] += 0.01

    def tiring():
        steady()
        if clock[0] > 0.1:
            raise KeyError("tile")

    rows = list(raced([entry("a", steady), entry("b", tiring, peer=True)], 0.09, CPU))
    assert rows[0]["ms"] == pytest.approx(10)
    assert rows[1] == {"contender": "b", "mode": "eager", "skipped": "failed with KeyError ('tile')"}
    with pytest.raises(KeyError):
        list(raced([entry("b", tiring)], 0.09, CPU))


def test_on_a_gpu_a_round_has_short_turns_and_a_long_call_takes_one(monkeypatch):
    turns = {5: [], 200: []}

    def laps(call, count, device):
        turns[call()].append(count)
        return [call()] * count

    monkeypatch.setattr(timing, "laps", laps)
    list(raced([entry("short", lambda: 5), entry("long", lambda: 200)], 0.3, torch.device("cuda")))
    assert turns[5][3:] == [3 + 5] * 11  # after two calls to learn the cost, and the first turn
    assert turns[200] == [1] * 4
