"""Processes on loopback, which run the tests' functions as ranks."""

import contextlib
import datetime
import io
import multiprocessing
import os
import traceback
import warnings

import simulator
import torch
import torch.distributed as dist

PATIENCE = 300


def _serve(rank, size, store, backend, connection):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if torch.cuda.is_available():
        torch.cuda.set_device(rank % torch.cuda.device_count())
    timeout = datetime.timedelta(seconds=2 * PATIENCE)
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=size, timeout=timeout)
    while True:
        function, card_folder, arguments = connection.recv()
        torch.manual_seed(0)
        try:
            with (
                warnings.catch_warnings(),
                simulator.simulated_card(card_folder) if card_folder else contextlib.nullcontext(),
            ):
                reply = function(rank, *arguments), None
        except BaseException:
            reply = None, traceback.format_exc()
        # A pickled tensor would be shared memory, and stay tied to this process.
        torch.save(reply, file := io.BytesIO())
        connection.send_bytes(file.getvalue())


class World:
    def __init__(self, folder, backend, size):
        context = multiprocessing.get_context("spawn")
        self.connections, self.processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            self.processes.append(context.Process(target=_serve, args=(rank, size, folder / "store", backend, theirs)))
            self.processes[-1].start()
            self.connections.append(ours)
        self.is_broken = False

    def start(self, function, *arguments, card_folder=None):
        self.is_broken = True
        for connection in self.connections:
            connection.send((function, card_folder, arguments))

    def result_of(self, rank):
        assert self.connections[rank].poll(PATIENCE), f"rank {rank} hangs"
        result, failure = torch.load(io.BytesIO(self.connections[rank].recv_bytes()), "cpu", weights_only=False)
        assert failure is None, f"on rank {rank}:\n{failure}"
        return result

    def run(self, function, *arguments, card_folder=None):
        """Calls `function(rank, *arguments)` on all, and returns their results."""
        self.start(function, *arguments, card_folder=card_folder)
        first = self.connections.index(multiprocessing.connection.wait(self.connections, PATIENCE)[0])
        results = {rank: self.result_of(rank) for rank in sorted(range(len(self.connections)), key=first.__ne__)}
        self.is_broken = False
        return tuple(results[rank] for rank in sorted(results))

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
