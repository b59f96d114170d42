"""Build and enqueue the shipped modules on Intel's real driver, told to simulate a GPU that executes nothing.

Each GPU gets a process with no compiler on its PATH, where the package's own launchers meet a queue like torch's.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, byref, c_int32, c_uint32, c_void_p, cast
from unittest import mock

import torch

from lightx2v_xpu.backends.contract import Call, Scales
from lightx2v_xpu.backends.xe import engine, gpu, level_zero
from lightx2v_xpu.backends.xe.modules import SIMD8_PAIRED, SIMD16, Attention, Module, Product, Rounding
from lightx2v_xpu.backends.xe.signature import Value
from tools.xe import BUILD, GPUS, add_selection, as_torch, launcher_of, linked, selected, sid

# Beside those: Arc A-series with a queue that batches, as under Windows; Nova Lake, which no table of ours names; and
# Meteor Lake, which must be refused.
FAMILIES = {**GPUS, "dg2+batching": SIMD8_PAIRED, "nvl-s": SIMD16, "mtl-h": None}
SIMULATION = {
    "ZE_ENABLE_ALT_DRIVERS": str(sid.LIBRARIES / "libze_intel_gpu.so.1"),
    "ZE_ENABLE_VALIDATION_LAYER": "1",
    "ZE_ENABLE_PARAMETER_VALIDATION": "1",
    "NEO_CACHE_PERSISTENT": "0",
    "NEOReadDebugKeys": "1",
    "SetCommandStreamReceiver": "5",
    "HardwareInfoOverride": "2x4x8",
    # Debian builds the driver without aubstream. It crashes unless told so, and cannot then make its bindless heaps.
    "UseAubStream": "0",
    "UseBindlessMode": "0",
    "UseExternalAllocatorForSshAndDsh": "0",
}
CHILD = "import sys; from tools.xe import simulate; simulate.child(*sys.argv[1:])"
SUCCEED = CFUNCTYPE(c_int32)(lambda: 0)
CONTEXT, KERNEL_PROPERTIES = 0xD, 0x1E


def missing() -> str | None:
    return sid.missing() or as_torch.missing()


def passes(name: str, patterns: Sequence[str]) -> bool:
    product, _, batching = name.partition("+")
    settings = {**SIMULATION, "ProductFamilyOverride": product, "PATH": ""}
    settings["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(BUILD.parent)]))
    if batching:
        settings["UR_L0_USE_IMMEDIATE_COMMANDLISTS"] = "0"
    as_torch.built()
    with tempfile.TemporaryDirectory() as folder:  # the driver may leave files
        command = [*sid.runner(), sys.executable, "-u", "-c", CHILD, name, *patterns]
        return subprocess.run(command, env=os.environ | settings, cwd=folder).returncode == 0


class Simulated(gpu.Gpu):
    """The tensors are the host's. Once they have passed the checks, the device's memory takes their place."""

    def __init__(self, stream: as_torch.Stream) -> None:
        super().__init__(torch.device("xpu", 0))
        self.stream, self.memory = stream, as_torch.call("allocate", stream.sycl_queue, 2**20)

    def submit(self, kernel: c_void_p, group_size: int, parts: Sequence[range], values: Sequence[Value]) -> None:
        found = level_zero.structure(KERNEL_PROPERTIES, (c_uint32 * 64)())
        level_zero.call("zeKernelGetProperties", kernel, byref(found))
        assert found.last[:2] == [len(values) + 1, group_size], "the driver counts other arguments or work-items"
        as_torch.call("copy", self.stream.sycl_queue, self.memory, self.memory + 512, 512)  # work to come after
        on_device = [c_void_p(self.memory) if isinstance(each, c_void_p) and each else each for each in values]
        super().submit(kernel, group_size, parts, on_device)


def child(name: str, *patterns: str) -> None:
    _skip_residency()
    stream = as_torch.Stream(on_gpu=True)
    with as_torch.current(stream), mock.patch.object(engine, "FLOP_PER_VECTOR_ENGINE", 1):  # several launches each
        assert gpu.missing() is None
        simulated = Simulated(stream)
        assert simulated.family == FAMILIES[name], f"{name} was taken for {simulated.family}"
        if reason := simulated.missing():
            return print(f"{name:<14}{reason}")
        modules = [each for each in selected(patterns) if simulated.family and each.serves(simulated.family)]
        for module in modules:
            with mock.patch.object(simulated, "run", wraps=simulated.run) as run:
                _launch(module, simulated)
            assert module in (call.args[0] for call in run.call_args_list)
            stream.synchronize()
    return print(f"{name:<14}{len(modules)} modules built and enqueued")


def _launch(module: Module, simulated: Simulated) -> None:
    launcher = launcher_of(module, simulated)
    if isinstance(module, Attention):
        v = torch.empty(1, 1280, 2, module.head_dim, dtype=module.dtype)
        q, scales = (v.to(torch.int8), Scales(*torch.empty(2, 1, 2, 1280))) if module.int8 else (v, None)
        launcher.run(Call(q, q, v, 1.0, scales=scales))
    elif isinstance(module, Product | Rounding):
        x = launcher.round(torch.empty(1280, 256, dtype=module.dtype))
        launcher.multiply(x, x, None, False, module.dtype)
    else:
        operation, variant = next(linked.checks(module))
        operation.fault(launcher, variant, torch.device("cpu"), under_load=False)


def _skip_residency() -> None:
    """Without aubstream, zeContextMakeMemoryResident always fails, and SYCL needs it. Replace it in its table."""
    level_zero.call("zeInit", 1)
    driver = level_zero.create("zeDriverGet", byref(c_uint32(1)))
    context = level_zero.create("zeContextCreate", driver, byref(level_zero.structure(CONTEXT, 0)))
    table = POINTER(c_void_p)
    core = cast(cast(context, table)[0], table)  # ze_dditable_driver_t
    cast(core[10], table)[4] = cast(SUCCEED, c_void_p)  # Context->pfnMakeMemoryResident


def main() -> None:
    add_selection(parser := argparse.ArgumentParser(description=__doc__))
    parser.add_argument("--gpus", nargs="+", choices=FAMILIES, default=FAMILIES)
    args = parser.parse_args()
    if reason := missing():
        sys.exit(reason)
    if failed := [name for name in args.gpus if not passes(name, args.only)]:
        sys.exit(f"Failed on {', '.join(failed)}")


if __name__ == "__main__":
    main()
