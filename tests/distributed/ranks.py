"""Processes that form a group once, and then run one function after another."""

import datetime
import multiprocessing
import multiprocessing.connection
import os
import pickle
import sys
import tempfile
import time
import traceback

import pytest
import torch
import torch.distributed as dist

TIMEOUT_S = 120
_SLOW_IMPORTS = [
    "pytest",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.testing._comparison",
    "transformer_engine.pytorch",
]


def device():
    """This rank's."""
    is_gpu = dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if is_gpu else torch.device("cpu")


def _serve(pipe, backend, rank, size, folder):
    os.environ["NVTE_BACKEND"] = "native"
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    store = dist.FileStore(os.path.join(folder, "store"), size)
    timeout = datetime.timedelta(seconds=TIMEOUT_S)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    while True:
        try:
            function, args, kwargs = pickle.loads(pipe.recv_bytes())
            torch.manual_seed(0)
            pipe.send_bytes(pickle.dumps((None, function(*args, **kwargs))))
        except EOFError:
            return
        except BaseException:  # pytest's outcomes are no Exceptions
            pipe.send_bytes(pickle.dumps((traceback.format_exc(), None)))


class Ranks:
    def __init__(self, backend, size):
        self.backend, self.size, self._workers = backend, size, {}

    def _start(self):
        # A fork server imports PyTorch once for all ranks.
        forks = self.backend == "gloo" and "forkserver" in multiprocessing.get_all_start_methods()
        context = multiprocessing.get_context("forkserver" if forks else "spawn")
        if forks:
            context.set_forkserver_preload(_SLOW_IMPORTS)
        self._folder = tempfile.TemporaryDirectory()
        for rank in range(self.size):
            ours, theirs = context.Pipe()
            arguments = theirs, self.backend, rank, self.size, self._folder.name
            self._workers[ours] = context.Process(target=_serve, args=arguments, daemon=True)
            self._workers[ours].start()
            theirs.close()

    def stop(self):
        for pipe, process in self._workers.items():
            process.kill()
            process.join()
            pipe.close()
        if self._workers:
            self._folder.cleanup()
        self._workers = {}

    def run(self, function, *args, **kwargs):
        """Each rank's result of a module-level function. All ranks start from seed 0."""
        __tracebackhide__ = True
        if not self._workers:
            self._start()
        pipes, results, deadline = list(self._workers), {}, time.monotonic() + TIMEOUT_S
        for pipe in pipes:
            pipe.send_bytes(pickle.dumps((function, args, kwargs)))
        while waiting := [pipe for pipe in pipes if pipe not in results]:
            ready = multiprocessing.connection.wait(waiting, deadline - time.monotonic())
            pipe = (ready or waiting)[0]
            try:
                error, results[pipe] = pickle.loads(pipe.recv_bytes()) if ready else ("hangs", None)
            except (EOFError, ConnectionError):
                error = "died"
            if error is not None:
                self.stop()  # the others may be waiting for it
                pytest.fail(f"rank {pipes.index(pipe)} of {self.size}: {error}", pytrace=False)
        return [results[pipe] for pipe in pipes]
