"""Writes results.md and the README's picture from the published data. `make results` runs it."""

from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd
from matplotlib.figure import Figure

from moelab.lab.study import ablation, standings, tables
from moelab.lab.study.finish import Finish
from moelab.lab.study.plots import speed, style
from moelab.storage import load_json

DOCS = Path(__file__).parent
PUBLISHED = DOCS.parent / "figures" / "published"
LARGE = 16384
CASES = {
    f"Training, {LARGE} tokens": ("training", LARGE, "eager"),
    f"Forward, {LARGE} tokens": ("forward", LARGE, "eager"),
    "1024 tokens, CUDA graph": ("forward", 1024, "graph"),
    "128 tokens, CUDA graph": ("forward", 128, "graph"),
    "16 tokens, CUDA graph": ("forward", 16, "graph"),
    "1 token, CUDA graph": ("forward", 1, "graph"),
    "1 token, eager": ("forward", 1, "eager"),
}


def folder(notebook: int) -> Path:
    return next(PUBLISHED.glob(f"{notebook:02}_*"))


@cache
def load(kind: str, notebook: int, name: str | None = None) -> dict[str, Any]:
    return load_json(kind, folder(notebook) / f"{name or kind}.json")


def origin(notebook: int) -> str:
    made = load("claims", notebook)["environment"]
    link = f"[Notebook {notebook:02}](../notebooks/{folder(notebook).name}.ipynb)"
    return f"{link}, on one {made['device']}, with torch {made['torch']}, at commit {made['commit'][:7]}."


def markdown(table: pd.DataFrame, form: str = "#.3g") -> str:
    text = table.map(
        lambda cell: cell if isinstance(cell, str) else f"{cell:{form}}".removesuffix("."), "ignore"
    ).fillna("")
    rows = [[*table.index.names, *table.columns], *text.reset_index().to_numpy()]
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in rows]
    return "\n".join([lines[0], "|" + "---|" * table.index.nlevels + "--:|" * table.shape[1], *lines[1:]])


def pivot(rows: pd.DataFrame, value: str, by: dict[str, str], across: str = "shape", form: str = "#.3g") -> str:
    """`value` with a column for each of `across`, and a row for each of the columns `by`, under their new names."""
    table = rows.pivot_table(value, list(by), across, aggfunc=lambda cell: cell.item(), sort=False)
    return markdown(table.rename_axis(list(by.values()))[rows[across].unique()], form)


def claims(notebook: int, *parts: str) -> str:
    """The claims that hold each of `parts`, with their verdicts."""
    found = [next(each for each in load("claims", notebook)["claims"] if part in each["claim"]) for part in parts]
    rows = ("| {claim} | {verdict} | {evidence} |".format(**claim) for claim in found)
    return "\n".join(["| Claim | Verdict | Evidence |", "|---|---|---|", *rows])


def arms(notebook: int, baseline: str, **columns: str) -> str:
    """Each arm's loss, its difference from `baseline` within seeds, and the metrics `columns` under their titles."""
    results = tables.results(load("sweep", notebook)["runs"])
    loss = results[["causal_loss"]]
    table = tables.with_intervals(tables.paired(loss, baseline)).set_axis([f"Less '{baseline}'"], axis=1)
    table.loc[baseline] = ""
    means = results.groupby("arm").mean()
    table.insert(0, "Loss", means["causal_loss"])
    return markdown(table.join(means[list(columns)].rename(columns=columns)).rename_axis("Arm"), ".3f")


def zoo() -> str:
    """Each gate's loss as published and tuned, best first, and the latter's difference from topk's within seeds."""
    published, tuned = (tables.results(load("sweep", 4, name)["runs"])[["causal_loss"]] for name in ("sweep", "tuned"))
    gaps = tables.with_intervals(tables.paired(tuned, "topk")).iloc[:, 0].drop("topk")
    means = {
        name: each["causal_loss"].groupby("arm").mean()
        for name, each in (("As published", published), ("Tuned", tuned))
    }
    table = pd.DataFrame(means).join(gaps.rename("Tuned, less tuned topk"))
    return markdown(table.sort_values("Tuned").rename_axis("Gate"), ".3f")


def layers() -> str:
    found = standings.matched(load("benchmark", 3, "layers"))
    eager, graph = (
        found[found["mode"] == mode].set_index(["shape", "tokens", "contender"]) for mode in ("eager", "graph")
    )
    columns = {
        "Eager, ms": eager["ms"],
        "Eager, over the baseline": eager["over_baseline"],
        "Graph, ms": graph["ms"],
        "Graph, over the baseline": graph["over_baseline"],
        "Launches": eager["launches"].map("{:.0f}".format, "ignore"),
    }
    return markdown(pd.DataFrame(columns).reindex(eager.index).rename_axis(["Shape", "Tokens", "What runs"]))


def scaling() -> str:
    """The dense loss at each size, and what more experts take off it."""
    losses = {}
    for path in sorted(folder(12).glob("size_*.json")):
        loss = tables.results(load_json("sweep", path)["runs"])["causal_loss"].groupby("arm", sort=False).mean()
        gains = loss.filter(like="experts") - loss["dense"]
        losses[path.stem.removeprefix("size_").replace("x", " × ")] = {"Dense loss": loss["dense"], **gains}
    return markdown(pd.DataFrame(losses).T.rename_axis("Width × layers"), ".3f")


def costs(*starts: str) -> str:
    """What the arms of notebook 13 whose names begin with one of `starts` cost Granite."""
    found = ablation.costs_of(load("benchmark", 13, "cost")["rows"])
    return markdown(ablation.table({name: cost for name, cost in found.items() if name.startswith(starts)}))


def rows(notebook: int, name: str = "benchmark") -> pd.DataFrame:
    return pd.DataFrame(load("benchmark", notebook, name)["rows"])


def duels() -> pd.DataFrame:
    """Notebook 03's timings in the `CASES`. `ratio` is a contender's time over moelab's in the same run."""
    runs = {"main": load("benchmark", 3), "separate": load("benchmark", 3, "separate/sonicmoe")}
    cases = pd.DataFrame([(name, *case) for name, case in CASES.items()], columns=["case", "pass", "tokens", "mode"])
    found = cases.merge(standings.of_runs(runs))
    words = found["over_own"].map("{:.2f}".format)
    return found.assign(
        ratio=words.where(found["outcome"] != "tie", "tie").where(found["outcome"] != "loss", "**" + words + "**")
    )


def picture(timed: pd.DataFrame) -> Figure:
    timed = timed[(timed["scheme"] == "") & ((timed["run"] == "main") | ~timed["is_own"])]
    figure, panels = style.new_panels(3, height=3.4)
    names, shapes = sorted(timed["contender"].unique(), key=lambda name: name != "moelab"), timed["shape"].unique()
    for axes, case in zip(panels, (name for place, name in enumerate(CASES) if place in (0, 1, 5)), strict=True):
        times = timed[timed["case"] == case].pivot(index="shape", columns="contender", values="over_own").loc[shapes]
        present = [name for name in names if name in times]
        for place, name in enumerate(present):
            looks = style.bar_looks(speed.CONTENDERS[name][0], list(speed.CONTENDERS).index(name))
            at = style.bar_places(len(shapes), place, len(present))
            axes.bar(at, times[name], 0.86 / len(present), label=name, **looks)
        axes.axhline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", visible=False)
        axes.set(title=case, xticks=range(len(shapes)), xticklabels=shapes, xlabel="the model whose experts are timed")
    panels[0].set_ylabel("time, with moelab's as 1")
    bars = {bar.get_label(): bar for axes in panels for bar in axes.containers}
    figure.legend([bars[name] for name in names], names, loc="outside lower center", ncols=len(names))
    card = load("claims", 3)["environment"]["device"]
    other = load("benchmark", 3, "separate/sonicmoe")["environment"]["device"]
    apart = f" (SonicMoE beside moelab on one {other})" * (other != card)
    figure.suptitle(f"Time of one layer's experts in bfloat16, on one {card}{apart}. Shorter is faster")
    return figure


def page() -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(DOCS), undefined=jinja2.StrictUndefined, keep_trailing_newline=True
    )
    helpers = load, origin, markdown, pivot, claims, arms, zoo, layers, scaling, costs, rows, Finish
    tools = {tool.__name__: tool for tool in helpers}
    return templates.get_template("results.md.jinja").render(tools, timed=duels(), tables=tables, standings=standings)


if __name__ == "__main__":
    (DOCS / "results.md").write_text(page(), encoding="utf-8")
    style.save(picture(duels()), DOCS / "speed.png")
