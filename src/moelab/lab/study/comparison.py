"""One gate against a baseline, over paired seeds."""

import pandas as pd

from moelab.lab.config import Config
from moelab.lab.study import tables
from moelab.lab.study.stats import interval, verdict
from moelab.lab.sweep import Runs

GATE, BASELINE = "gate", "baseline"
_JUDGED = {"causal_loss": "causal held-out loss", "served_violation": "balance (MaxVio)"}
_SHOWN = {"loss": "ordinary held-out loss", "experts_per_token": "experts per token"}


def arms(gate: Config, baseline: Config) -> dict[str, Config]:
    """What to sweep for a `Comparison`."""
    return {GATE: gate, BASELINE: baseline}


class Comparison:
    """Lower is better in both measures. `str` gives the table.

    Attributes:
        results: `tables.results` of the runs.
        differences: the gate's results less the baseline's, by seed.
        verdicts: for `causal_loss` and `served_violation`: "better", "worse" or "no detectable difference".
    """

    def __init__(self, runs: Runs) -> None:
        self.results = tables.results(runs)
        self.differences = tables.paired(self.results, BASELINE).loc[GATE]
        self.verdicts = {name: verdict(interval(self.differences[name]), "better", "worse") for name in _JUDGED}

    def __str__(self) -> str:
        means = self.results.groupby("arm").mean()
        rows = {
            label: {arm: f"{means.loc[arm, name]:.3f}" for arm in (GATE, BASELINE)}
            | {"difference": str(interval(self.differences[name])), "verdict": self.verdicts.get(name, "")}
            for name, label in (_JUDGED | _SHOWN).items()
        }
        lines = [line.rstrip() for line in pd.DataFrame(rows).T.to_string(col_space=10).splitlines()]
        lines.append(f"Differences are within seeds, with 95% intervals over {len(self.differences)} seeds.")
        ratio = means.loc[GATE, "experts_per_token"] / means.loc[BASELINE, "experts_per_token"]
        if abs(ratio - 1) > 0.05:
            lines.append(f"The gate uses {ratio:.2f} times the baseline's experts per token, so their FLOPs differ.")
        return "\n".join(lines)
