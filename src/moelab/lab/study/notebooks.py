"""Running the notebooks, or redrawing what they saved. Both end with the report."""

import ast
import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import papermill

from moelab.lab.profiles import PROFILES
from moelab.lab.study import report
from moelab.lab.study.claims import CLAIMS, PUBLISHED
from moelab.lab.study.execution import Job, Outcome, execute, raise_failures
from moelab.lab.study.forecast import Forecast
from moelab.storage import load_json, sole_writer

REDRAWN = "redrawn"  # holds the published run's redrawn copy, since git tracks the original


def find_notebooks(folder: Path, wanted: Sequence[str] = ()) -> list[Path]:
    """The numbered notebooks in `folder`: all, or those whose name holds one of `wanted`."""
    paths = sorted(folder.glob("[0-9]*.ipynb"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no notebooks; run this in a checkout of moelab")
    for path in paths:  # the report reads them all, and only after the run
        try:
            json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not a notebook ({error}); restore it, or move it away") from None
    for word in wanted:
        if not any(word in path.stem for path in paths):
            raise ValueError(f"no notebook matches {word!r}; choose from {', '.join(path.stem for path in paths)}")
    return [path for path in paths if not wanted or any(word in path.stem for word in wanted)]


def assign_parameters(notebooks: Sequence[Path], parameters: Mapping[str, Any]) -> dict[Path, dict[str, Any]]:
    """Each notebook's share of `parameters`. Of a misspelt one papermill only warns, and runs with the default."""
    declared = {notebook: papermill.inspect_notebook(str(notebook)) for notebook in notebooks}
    known = {name: about["default"] for own in declared.values() for name, about in own.items()}
    for name, value in parameters.items():
        if name not in known:
            raise ValueError(f"no notebook has a parameter {name!r}; they have {', '.join(known)}")
        default = ast.literal_eval(known[name])
        if isinstance(default, list | dict | bool) and type(value) is not type(default):
            raise TypeError(f"{name} must be a {type(default).__name__}, such as {json.dumps(default)}, got {value!r}")
    return {
        notebook: {name: parameters[name] for name in own if name in parameters} for notebook, own in declared.items()
    }


def run_all(notebooks: Sequence[Path], profile: str, figures: Path, parameters: Mapping[str, Any]) -> None:
    """Run each notebook into `figures`/`profile`, and write the report there. Then raise if any failed."""
    if reserved := {"profile", "figures"} & set(parameters):
        raise ValueError(f"give {min(reserved)} as --{min(reserved)}, not as a parameter")
    jobs = [Job(notebook, figures, profile, own) for notebook, own in assign_parameters(notebooks, parameters).items()]
    raise_failures(_run_and_report(jobs, _published(notebooks, figures)))


def redraw(notebooks: Sequence[Path], profile: str | None, figures: Path) -> None:
    """Redraw the figures and the report of the run `profile`, or of every saved run, with the parameters that it had.

    A run of the user's is redrawn where it is, and the published one in `figures`/redrawn.
    """
    published = _published(notebooks, figures)
    folders = {PUBLISHED: published} | {name: figures / name for name in PROFILES}
    if profile is not None and profile not in folders:
        raise ValueError(f"unknown profile {profile!r}; choose from auto, {', '.join(folders)}")
    saved = {
        name: finished
        for name, folder in folders.items()
        if profile in (None, name)
        and (finished := [each for each in notebooks if (folder / each.stem / CLAIMS).exists()])
    }
    if not saved:
        where = folders[profile] if profile else figures
        raise FileNotFoundError(f"{where} holds no finished run of these notebooks; run make reproduce")
    outcomes = []
    for name, finished in saved.items():
        if name == PUBLISHED:
            outcomes += _redraw_published(finished, published, figures)
            continue
        given = {
            each: load_json("claims", folders[name] / each.stem / CLAIMS).get("parameters", {}) for each in finished
        }
        jobs = [Job(notebook, figures, name, own | {"measure": False}) for notebook, own in given.items()]
        outcomes += _run_and_report(jobs, published)
    raise_failures(outcomes)


def stage(notebook: Path, source: Path, figures: Path) -> Job:
    """Copy the data that `notebook` saved under `source` to `figures`/published, and return the job that draws it."""
    target = figures / PUBLISHED / notebook.stem
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source / notebook.stem, target, ignore=shutil.ignore_patterns("*.png"))
    return Job(notebook, figures, PUBLISHED, {"measure": False})


def _redraw_published(notebooks: Sequence[Path], published: Path, figures: Path) -> list[Outcome]:
    """The original gets only the pictures that it lacks: another matplotlib would change every file."""
    outcomes = _run_and_report([stage(notebook, published, figures / REDRAWN) for notebook in notebooks], None)
    for outcome in outcomes if published.parent == figures else ():
        for picture in outcome.job.claims.parent.glob("*.png"):
            if not (original := published / picture.parent.name / picture.name).exists():
                shutil.copyfile(picture, original)
    return outcomes


def _published(notebooks: Sequence[Path], figures: Path) -> Path:
    """Results that go elsewhere are still compared with the published run of the notebooks' checkout."""
    own = figures / PUBLISHED
    return own if own.exists() else notebooks[0].absolute().parent.parent / "figures" / PUBLISHED


def _run_and_report(jobs: Sequence[Job], published: Path | None) -> list[Outcome]:
    first, outcomes = jobs[0], list[Outcome]()
    page = first.figures / first.profile / report.PAGE
    with sole_writer(page):
        page.unlink(missing_ok=True)  # or a run that is killed would leave the last one's
        # Notebooks that share the machine would spoil each other's timings, which at smoke mean nothing.
        side_by_side = first.profile == "smoke" or not any(job.measures for job in jobs)
        forecast = Forecast([] if side_by_side else jobs, published)
        try:
            forecast.show(outcomes)
            for outcome in execute(jobs, side_by_side=side_by_side):
                outcomes.append(outcome)
                forecast.show(outcomes)
        finally:
            notebooks = find_notebooks(first.notebook.parent)
            summary = report.write_page(page, report.of_run(notebooks, jobs, outcomes, published))
            print(f"\n{summary}\nFigures, data and executed notebooks are in {page.parent}\nReport: {page}", flush=True)
    return outcomes
