"""Running a test's function on several real processes, joined by gloo over the loopback interface."""

import multiprocessing
import os
import runpy
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


def launch(function, world_size, *args, timeout=180):
    """What `function(*args)` returns on each rank, with tensors on the CPU. The default group is initialised.

    `function` is defined at the top of its file, which each process runs again. If a rank raises, so does
    this call, with that rank's traceback. No process outlives the call.
    """
    # The server is a fresh interpreter that never touches CUDA, so its forks may, whatever this process has done.
    # A registered op's first call imports the compiler, which takes seconds but may look for a GPU.
    compiler = [] if torch.cuda.is_available() else ["torch._dynamo"]
    multiprocessing.set_forkserver_preload(["torch", "pytest", "moelab", *compiler])
    deadline = time.monotonic() + timeout
    with tempfile.TemporaryDirectory() as folder:
        job = (function.__code__.co_filename, function.__name__, args)
        settings = (world_size, Path(folder), dict(os.environ), timeout, job)
        context = torch.multiprocessing.start_processes(
            _run, settings, world_size, join=False, start_method="forkserver"
        )
        try:
            while not context.join(max(deadline - time.monotonic(), 0)):
                if time.monotonic() >= deadline:
                    raise TimeoutError(f"{function.__name__} on {world_size} ranks took over {timeout} s")
        finally:
            for process in context.processes:
                process.kill()
                process.join()
        return [torch.load(Path(folder, f"{rank}.pt"), "cpu", weights_only=False) for rank in range(world_size)]


def _run(rank, world_size, folder, environment, timeout, job):
    os.environ.clear()  # the server's dates from the first launch
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    path, name, args = job
    function = runpy.run_path(path)[name]  # pytest's importlib mode leaves a test file with no name to import
    rendezvous = (folder / "rendezvous").as_uri()
    dist.init_process_group("gloo", rendezvous, timedelta(seconds=timeout), world_size, rank)
    torch.save(function(*args), folder / f"{rank}.pt")
    dist.barrier()  # a rank that left early would cut its peers' connections
    dist.destroy_process_group()
