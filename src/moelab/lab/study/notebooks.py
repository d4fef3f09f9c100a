"""Running the notebooks, and publishing a finished GPU run."""

import ast
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import nbformat
import papermill
from ipykernel.kernelspec import write_kernel_spec
from nbclient.exceptions import DeadKernelError
from traitlets.config import Config

from moelab.lab.provenance import CODE
from moelab.lab.study.study import CLAIMS, PUBLISHED
from moelab.storage import atomic, load_json

_KERNEL = "moelab-run"


def find_notebooks(folder: Path, wanted: Sequence[str] = ()) -> list[Path]:
    """The numbered notebooks in `folder`: all, or those whose name holds one of `wanted`."""
    paths = sorted(folder.glob("[0-9]*.ipynb"))
    if not paths:
        raise FileNotFoundError(f"{folder} holds no notebooks; run this in a checkout of moelab")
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


@contextmanager
def _own_kernel() -> Iterator[dict[str, Any]]:
    """papermill's options for this very interpreter, whichever Python the user's "python3" kernel starts."""
    before = os.environ.copy()
    with TemporaryDirectory() as scratch:
        write_kernel_spec(Path(scratch, "kernels", _KERNEL))
        # Over TCP, ipykernel warns at every start that the link is not encrypted.
        link = {"transport": "ipc", "ip": str(Path(scratch, "link"))} if os.name == "posix" else {}
        os.environ["JUPYTER_PATH"] = scratch
        try:
            yield {"kernel_name": _KERNEL, "config": Config(KernelManager=link)}
        finally:
            del os.environ["JUPYTER_PATH"]
            os.environ.update(before)


def execute(notebook: Path, output: Path, parameters: Mapping[str, Any]) -> None:
    """Run `notebook` into `output`, passing on what it prints."""
    output.parent.mkdir(parents=True, exist_ok=True)
    streams = {"progress_bar": False, "stdout_file": sys.stdout, "stderr_file": sys.stderr}
    with _own_kernel() as kernel:
        try:
            papermill.execute_notebook(str(notebook), str(output), dict(parameters), **kernel, **streams)
        except papermill.PapermillExecutionError as error:
            raise RuntimeError(f"{notebook.name} failed with {error.ename}: {error.evalue} (see {output})") from error
        except (KeyboardInterrupt, DeadKernelError) as error:
            logging.getLogger("asyncio").disabled = True  # or it prints the abandoned cell's traceback
            raise InterruptedError(f"{notebook.name} was stopped; the same command resumes it") from error


def run_all(notebooks: Sequence[Path], profile: str, figures: Path, parameters: Mapping[str, Any]) -> None:
    """Run each notebook into `figures`/`profile`. One that fails does not stop the others."""
    if reserved := {"profile", "figures"} & set(parameters):
        raise ValueError(f"give {min(reserved)} as --{min(reserved)}, not as a parameter")
    failures = []
    for notebook, own in assign_parameters(notebooks, parameters).items():
        print(f"\n== {notebook.name} at the {profile} profile", flush=True)
        try:
            execute(notebook, figures / profile / notebook.name, {"profile": profile, "figures": str(figures), **own})
        except RuntimeError as error:
            failures.append(str(error))
    if failures:
        raise RuntimeError("\n".join(failures))
    print(f"\nFigures, data and executed notebooks are in {figures / profile}")


def publish(notebooks: Sequence[Path], figures: Path) -> None:
    """Copy the notebooks' `gpu` data to `figures`/published, and show it in them. A failure changes nothing."""
    for notebook in notebooks:
        _check_publishable(notebook, figures / "gpu")
    with TemporaryDirectory(dir=figures.absolute()) as scratch:
        staged = Path(scratch, PUBLISHED)
        for notebook in notebooks:
            shutil.copytree(
                figures / "gpu" / notebook.stem, staged / notebook.stem, ignore=shutil.ignore_patterns("*.png")
            )
            execute(notebook, staged / notebook.name, {"profile": PUBLISHED, "measure": False, "figures": scratch})
        (figures / PUBLISHED).mkdir(exist_ok=True)
        for notebook in notebooks:
            if (target := figures / PUBLISHED / notebook.stem).exists():
                target.rename(Path(scratch, notebook.stem))
            (staged / notebook.stem).rename(target)
            _adopt_outputs(notebook, staged / notebook.name)


def _check_publishable(notebook: Path, folder: Path) -> None:
    claims, executed = folder / notebook.stem / CLAIMS, folder / notebook.name
    if not (claims.exists() and executed.exists()):
        raise FileNotFoundError(f"{notebook.name} has not finished at the gpu profile in {folder}; run make reproduce")
    if given := set(nbformat.read(executed, 4).metadata.papermill.parameters) - {"profile", "figures"}:
        raise ValueError(f"{executed} ran with its own {', '.join(sorted(given))}; run make reproduce")
    if load_json("claims", claims)["environment"]["code"] != CODE:
        raise ValueError(f"the code has changed since {executed} ran; run make reproduce")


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
