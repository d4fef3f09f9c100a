"""What a race's rows say: who reached the dense champion's loss how much sooner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from moelab.lab.race import CHALLENGER, DENSE, MOE
from moelab.lab.study.stats import interval, verdict

_DESIGN = ("dim", "layers", "hidden_dim", "activation", "batch", "muon_rate", "learning_rate", "precision")
_SPARSE = ("num_experts", "top_k", "shared_experts", "dense_layers", "latent_dim", "gate", "gate_options")
_MEASURED = {
    "parameters": ("parameters (M)", 1e-6),
    "flops_per_token": ("MFLOPs a token", 1e-6),
    "tokens_per_second": ("tokens a second (k)", 1e-3),
    "mfu": ("MFU (%)", 100),
    "setup_seconds": ("setup (s)", 1),
}


class Finish:
    """The result of a race. `str` gives its tables.

    Attributes:
        trials: the search's rows, in order.
        finals: the rows of the runs on fresh seeds.
        by_seed: for each budget, rival and seed, the dense champion's seconds and tokens over those in which the rival
            reached its loss: `sooner` and `fewer_tokens`. They are NaN if it never did.
    """

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        table = pd.DataFrame(rows)
        self.trials, self.finals = table[table["change"].notna()], table[table["change"].isna()]
        dense = self.finals[self.finals["side"] == DENSE].set_index(["budget", "seed"])
        rivals = self.finals[self.finals["side"] != DENSE].groupby(["budget", "side", "seed"], sort=False)
        found = {key: _over(dense.loc[key[0], key[2]], runs) for key, runs in rivals}
        self.by_seed = pd.DataFrame(found).T.rename_axis(["budget", "side", "seed"]).sort_index()
        self.budgets = sorted(set(table["budget"]))

    def sooner(self, budget: float, side: str = MOE) -> pd.Series:
        return self.by_seed["sooner"].loc[budget, side]

    def designs(self) -> pd.DataFrame:
        """A column of text for each champion."""
        columns = {}
        for (budget, side), runs in self.finals.groupby(["budget", "side"], sort=False):
            config, measured = runs["config"].iloc[0], runs[list(_MEASURED)].astype(float)
            sparse = () if config["dense"] else _SPARSE
            own = {name: str(config[name]) for name in (*_DESIGN, *sparse) if config[name] not in (None, [], {})}
            if config["dense"]:
                own["hidden_dim"] = f"{config['top_k']} × {config['hidden_dim']}"
            own |= {label: f"{measured[name].mean() * unit:.4g}" for name, (label, unit) in _MEASURED.items()}
            columns[f"{side}, {budget:g} s"] = own
        order = [*_DESIGN, *_SPARSE, *(label for label, _ in _MEASURED.values())]
        return pd.DataFrame(columns).reindex(order).replace("nan", np.nan).dropna(how="all").fillna("")

    def ratios(self) -> pd.DataFrame:
        """As text. `sooner` is the product of the other two."""
        table = self.by_seed.assign(speed=self.by_seed["sooner"] / self.by_seed["fewer_tokens"])
        names = {"sooner": "times sooner", "fewer_tokens": "times fewer tokens", "speed": "times the speed"}
        return table.groupby(["budget", "side"]).agg(described).rename(columns=names)

    def __str__(self) -> str:
        lines = [self.designs().to_string(), "", "Against the dense champion, with 95% intervals:"]
        lines.append(self.ratios().to_string())
        for budget in self.budgets if CHALLENGER in set(self.finals["side"]) else ():
            lead = self.sooner(budget, CHALLENGER) / self.sooner(budget)
            outcome = "not compared" if lead.isna().any() else judged(lead, 1, "better", "worse")
            lines.append(f"At {budget:g} s, the challenger against the MoE champion: {described(lead)}, {outcome}")
        if self.finals["all_text"].any():
            lines.append("A run used up the text before its time. Give a larger corpus or fewer seconds.")
        return "\n".join(lines)


def _over(dense: pd.Series, runs: pd.DataFrame) -> dict[str, float]:
    """Between the last two `runs`, which lie on both sides of the loss; or of the shortest, if even that arrived."""
    last, target = runs.tail(2).sort_values("loss"), dense["loss"]
    if last["loss"].iloc[0] > target:
        return {"sooner": math.nan, "fewer_tokens": math.nan}
    last = runs.tail(1) if last["loss"].iloc[-1] <= target else last

    def ratio(name: str) -> float:
        return dense[name] / math.exp(np.interp(target, last["loss"], np.log(last[name])))

    return {"sooner": ratio("seconds"), "fewer_tokens": ratio("tokens")}


def described(ratios: pd.Series) -> str:
    """Their geometric mean, and its 95% interval."""
    if missing := ratios.isna().sum():
        return f"not reached on {missing} of {len(ratios)} seeds"
    mean, margin = interval(np.log(ratios))
    middle, low, high = np.exp([mean, mean - margin, mean + margin])
    return f"{middle:.2f}" + f" ({low:.2f} to {high:.2f})" * (len(ratios) > 1)


def judged(ratios: pd.Series, target: float, above: str = "met", below: str = "missed") -> str:
    return below if ratios.isna().any() else verdict(interval(np.log(ratios / target)), below, above)
