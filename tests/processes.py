"""Running a test's function on several real processes, joined over the loopback interface.

They use gloo, and share one GPU if there is any. With MOELAB_TEST_NCCL=1 each has a GPU of its own, and uses NCCL.
"""

import gc
import multiprocessing
import os
import pickle
import runpy
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

NCCL = os.environ.get("MOELAB_TEST_NCCL") == "1"


def rank_device():
    """Where this rank's tensors belong."""
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def launch(function, world_size, *args, timeout=180, dying=(), nccl=NCCL):
    """What `function(*args)` returns on each rank, with tensors on the CPU. The default group is initialised.

    `function` is defined at the top of its file, which each process runs again. If a rank raises, so does
    this call, with that rank's traceback. The ranks in `dying` must be killed, and give None.
    No process outlives the call.
    """
    if nccl and torch.cuda.device_count() < world_size:
        pytest.skip(f"NCCL needs {world_size} GPUs")
    # The server is a fresh interpreter that never touches CUDA, so its forks may, whatever this process has done.
    # A registered op's first call imports the compiler, which takes seconds but may look for a GPU.
    compiler = [] if torch.cuda.is_available() else ["torch._dynamo", "torch.distributed.fsdp", "moelab.parallel"]
    multiprocessing.set_forkserver_preload(["torch", "pytest", "moelab", *compiler])
    with tempfile.TemporaryDirectory() as name:
        folder, job = Path(name), pickle.dumps((function.__code__.co_filename, function.__name__, args))
        settings = (world_size, folder, dict(os.environ), timeout, job, nccl, bool(dying))
        spawn = multiprocessing.get_context("forkserver").Process
        processes = [spawn(target=_run, args=(rank, *settings), daemon=True) for rank in range(world_size)]
        try:
            for process in processes:
                process.start()
            _join(processes, folder, dying, timeout)
        finally:
            for process in filter(lambda process: process.pid, processes):
                process.kill()
                process.join()
        paths = [None if rank in dying else folder / f"{rank}.pt" for rank in range(world_size)]
        return [path and torch.load(path, "cpu", weights_only=False) for path in paths]


def _join(processes, folder, dying, timeout):
    deadline, running = time.monotonic() + timeout, {process.sentinel: rank for rank, process in enumerate(processes)}
    while running:
        if not (ended := wait(running, max(deadline - time.monotonic(), 0))):
            raise TimeoutError(f"ranks {sorted(running.values())} took over {timeout} s")
        for rank in map(running.pop, ended):
            processes[rank].join()
            if (code := processes[rank].exitcode) != (-9 if rank in dying else 0):
                errors = "".join(f"\nrank {path.stem}: {path.read_text()}" for path in sorted(folder.glob("*.txt")))
                raise RuntimeError(f"rank {rank} ended with code {code}{errors}")


def _run(rank, world_size, folder, environment, timeout, job, nccl, some_die):
    gc.freeze()  # a collection would walk, and so copy, every object of the server
    os.environ.clear()  # the server's dates from the first launch
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        path, name, args = pickle.loads(job)
        function = runpy.run_path(path)[name]  # pytest's importlib mode leaves a test file with no name to import
        if torch.cuda.is_available():
            torch.cuda.set_device(rank if nccl else 0)
        rendezvous, backend = (folder / "rendezvous").as_uri(), "cpu:gloo,cuda:nccl" if nccl else "gloo"
        dist.init_process_group(backend, rendezvous, timedelta(seconds=timeout), world_size, rank)
        torch.save(function(*args), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.txt").write_text(traceback.format_exc())
        os._exit(1)
    if some_die:
        os._exit(0)  # a group that lost a rank cannot be closed
    dist.barrier()  # a rank that left early would cut its peers' connections
    dist.destroy_process_group()
