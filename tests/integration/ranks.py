"""Runs a function on several gloo ranks over loopback, with the environment that torchrun gives them."""

import faulthandler
import multiprocessing
import os
import socket
import traceback

import torch
import torch.distributed as dist

from lightx2v_xpu.integration.parallel import ranks

PATIENCE = 240  # seconds


def launch(function, size, folder):
    """Each rank's exit code, and what `function(world)` returned or raised there. A rank that hangs fails the test."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([function.__module__])  # the ranks share one import of torch and diffusers
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    processes = [context.Process(target=_rank, args=(function, rank, size, port, folder)) for rank in range(size)]
    try:
        for process in processes:
            process.start()
        for process in processes:
            process.join(PATIENCE)
            assert process.exitcode is not None, "a rank hangs"
    finally:
        for process in filter(multiprocessing.Process.is_alive, processes):
            process.kill()
        del store
    files = [folder / f"{rank}.pt" for rank in range(size)]
    return [process.exitcode for process in processes], [torch.load(f) if f.exists() else None for f in files]


def _rank(function, rank, size, port, folder):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size, "MASTER_PORT": port}
    os.environ.update({name: str(value) for name, value in place.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(TORCHELASTIC_RESTART_COUNT="0", LIGHTX2V_XPU_CACHE=str(folder / f"cache-{rank}"))
    torch.set_num_threads(1)
    faulthandler.enable()
    try:
        with ranks("cpu") as world:
            torch.save(function(world), folder / f"{rank}.pt")
    except Exception:
        torch.save(traceback.format_exc(), folder / f"{rank}.pt")
        raise
