"""Publishing a finished GPU run."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import nbformat

from moelab.lab.provenance import CODE
from moelab.lab.study import report
from moelab.lab.study.claims import CLAIMS, PUBLISHED
from moelab.lab.study.execution import execute, raise_failures
from moelab.lab.study.notebooks import find_notebooks, stage
from moelab.storage import atomic, load_json


def publish(notebooks: Sequence[Path], figures: Path) -> None:
    """Copy the notebooks' `gpu` data to `figures`/published with its report, and show it in them.

    A failure changes nothing.
    """
    for notebook in notebooks:
        _check_publishable(notebook, figures / "gpu")
    published = figures / PUBLISHED
    with TemporaryDirectory(dir=figures.absolute()) as scratch:
        jobs = [stage(notebook, figures / "gpu", Path(scratch)) for notebook in notebooks]
        raise_failures(list(execute(jobs, side_by_side=True)))
        published.mkdir(exist_ok=True)
        for job in jobs:
            if (target := published / job.notebook.stem).exists():
                target.rename(Path(scratch, job.notebook.stem))
            job.claims.parent.rename(target)
            _adopt_outputs(job.notebook, job.executed)
    page = published / report.MARKDOWN
    summary = report.write_page(page, report.of_published(find_notebooks(notebooks[0].parent), published))
    print(f"\n{summary}\nReport: {page}")


def _check_publishable(notebook: Path, folder: Path) -> None:
    path = folder / notebook.stem / CLAIMS
    # Only a measuring run of `moelab reproduce` notes its parameters; JupyterLab may have run any cells.
    if not path.exists() or "parameters" not in (claims := load_json("claims", path)):
        raise FileNotFoundError(f"{notebook.name} has not finished at the gpu profile in {folder}; run make reproduce")
    if given := claims["parameters"]:
        raise ValueError(f"{path.parent} ran with its own {', '.join(sorted(given))}; run make reproduce")
    if claims["environment"]["code"] != CODE:
        raise ValueError(f"the code has changed since {path.parent} ran; run make reproduce")


def _adopt_outputs(notebook: Path, executed: Path) -> None:
    """Take only the outputs: papermill's metadata and its cell of parameters hold this machine's paths."""
    content, done = nbformat.read(notebook, 4), nbformat.read(executed, 4)
    ran = [cell for cell in done.cells if cell.cell_type == "code" and "injected-parameters" not in cell.metadata.tags]
    cells = [cell for cell in content.cells if cell.cell_type == "code"]
    for number, (cell, result) in enumerate(zip(cells, ran, strict=True), 1):
        cell.outputs = [output for output in result.outputs if output.get("name") != "stderr"]
        for counted in (cell, *(output for output in cell.outputs if "execution_count" in output)):
            counted.execution_count = number
    with atomic(notebook) as scratch:
        nbformat.write(content, scratch)
