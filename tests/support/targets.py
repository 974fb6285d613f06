"""Compiles our kernels for a GPU that is not here.

`compile_for` runs a function that calls our ops on meta tensors, and compiles each launch instead of
starting it. `compile_elsewhere` does so in a fresh process, as tests must: theirs may be in the interpreter.
"""

import contextlib
import functools
import gc
import importlib.util
import json
import os
import re
import subprocess
import sys
import tempfile
import traceback
from dataclasses import asdict, dataclass
from pathlib import Path
from unittest import mock

import pytest
import torch

from support.bundle import ROOT, import_source_tree
from support.cards import as_card, without_replays

# arch: SMs, shared memory of one program in KiB
TARGETS = {
    "sm80": (108, 163),
    "sm86": (28, 99),
    "sm89": (128, 99),
    "sm90": (132, 227),
    "sm100": (148, 227),
    "sm120": (170, 99),
    "gfx942": (304, 64),
    "gfx950": (256, 160),
    "gfx1100": (48, 64),
    "gfx1201": (32, 64),
}
# None is the installed one, which is 3.6 in CI. `make test` installs the others beside it.
TRITONS = [None, "3.7", "3.8", "3.9"]
NEWEST_TRITON = TRITONS[-1]
STACKS = Path(sys.prefix) / "stacks"


@dataclass
class Compiled:
    name: str
    shared: int
    registers: int
    spilled: int  # bytes for each thread
    assembly: str  # PTX or AMDGCN
    tensor_memory: int  # columns, of Blackwell's 512
    is_serialised: bool  # Whether Hopper's asynchronous products each wait for the one before.


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def hardware_of(arch):
    import triton

    import_source_tree()
    from fla_bundle.native.runtime.hardware import Hardware

    sm_count, shared = TARGETS[arch]
    version = tuple(map(int, triton.__version__.split(".")[:2]))
    return Hardware("cuda" if arch.startswith("sm") else "rocm", arch, sm_count, shared * 1024, version)


def unset_registers(sass):
    """The uniform registers that go into a sum before any instruction above has written them.

    The ptxas 12.8 in Triton 3.6 has built matrix descriptors that way, in kernels that `swizzles` finds two modes in.
    The kernel then gives wrong results or faults, and the interpreter cannot show it.
    """
    written, unset = set(), set()
    for operation, target, sources in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) (?:U?PT?\d?, )?UR(\d+)(.*?);", sass):
        if operation == "UIADD3.X":
            unset |= set(map(int, re.findall(r"UR(\d+)", sources))) - written
        wide = ".64" in operation or ".WIDE" in operation
        written |= set(range(int(target), int(target) + (4 if ".128" in operation else 2 if wide else 1)))
    return unset


def swizzles(ptx):
    """The swizzle modes of the matrix descriptors that a kernel makes by 64-bit sums: a descriptor's top two bits."""
    constants = {int(text) % 2**64 for text in re.findall(r"(?:add\.s64|or\.b64)\s.*, (-?\d{19});", ptx)}
    return {constant >> 62 for constant in constants}


def is_serialised(sass):
    """Short of registers, ptxas ends a group with every product. Otherwise only the last of a run has that flag."""
    products = re.findall(r"HGMMA.*?;", sass)
    return bool(products) and all("gsb0" in product for product in products)


def _summary(kernel):
    import triton

    sass = ""
    if "amdgcn" in kernel.asm:
        assembly = usage = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)"
    else:
        assembly, patterns = kernel.asm["ptx"], (r"REG:(\d+)", r"STACK:(\d+)")
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            Path(cubin.name).write_bytes(kernel.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
            if "wgmma" in assembly:
                assert len(swizzles(assembly)) <= 1, f"{kernel.name} mixes swizzles, so some shapes will be miscompiled"
                command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name]
                sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
                assert "HGMMA" in sass
                assert not unset_registers(sass), f"{kernel.name} is miscompiled"
    registers, spilled = (int(re.search(pattern, usage)[1]) for pattern in patterns)
    columns = getattr(kernel.metadata, "tmem_size", None) or 0
    return Compiled(kernel.name, kernel.metadata.shared, registers, spilled, assembly, columns, is_serialised(sass))


@contextlib.contextmanager
def compiling(arch, only="", once=False):
    """Within this, a launch compiles for `arch` and adds Triton's compiled kernel to the list that is yielded.

    `only` is a part of the names of the kernels to compile, or a list of them. With `once`, only the first launch
    of each kernel in each direction is compiled.
    """
    import triton
    from triton.backends.compiler import GPUTarget

    lanes = 64 if arch.startswith("gfx9") else 32
    target = GPUTarget("cuda", int(arch[2:]), lanes) if arch.startswith("sm") else GPUTarget("hip", arch, lanes)
    driver = mock.Mock(get_current_target=lambda: target, get_current_device=lambda: arch)
    triton.runtime.driver.set_active(driver)
    real_run, kernels, seen = triton.JITFunction.run, [], set()

    def compile_only(self, *args, warmup, **kwargs):
        if warmup:
            return real_run(self, *args, warmup=True, **kwargs)
        if not (only in self.__name__ if isinstance(only, str) else self.__name__ in only):
            return None
        if once and (self.__name__, kwargs.get("REVERSE")) in seen:
            return None
        seen.add((self.__name__, kwargs.get("REVERSE")))
        kernel = real_run(self, *args, warmup=True, **kwargs)
        if not any(kernel is known for known in kernels):
            kernels.append(kernel)

    with mock.patch.object(triton.JITFunction, "run", compile_only):
        yield kernels


def compile_for(arch, launches, *args, only="", once=False):
    """Every distinct kernel that `launches(hardware, *args)` starts."""
    card = hardware_of(arch)
    with (
        compiling(arch, only, once) as kernels,
        as_card(card),
        without_replays(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        launches(card, *args)
    return [_summary(kernel) for kernel in kernels]


@functools.cache
def _server(triton):
    paths = [ROOT / "tests", *([STACKS / f"triton-{triton}"] if triton else []), *sys.path]
    env = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"}
    env["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    command = [sys.executable, "-m", __name__]
    return subprocess.Popen(command, env=env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def compile_elsewhere(arch, launches, *args, triton=None, **choice):
    """`compile_for` in a fresh process. `launches` is a module-level function, and `args` are JSON values."""
    if triton and not (STACKS / f"triton-{triton}").is_dir():
        pytest.skip(f"Triton {triton} is not installed; `make test` does that")
    server = _server(triton)
    request = json.dumps([triton, arch, launches.__code__.co_filename, launches.__name__, args, choice])
    print(request, file=server.stdin, flush=True)
    reply = json.loads(server.stdout.readline())
    assert isinstance(reply, list), reply
    return [Compiled(**fields) for fields in reply]


def _reply(triton, arch, path, name, args, choice):
    try:
        assert triton in (None, ".".join(map(str, hardware_of(arch).triton))), f"this is not Triton {triton}"
        spec = importlib.util.spec_from_file_location("launches", path)
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return [asdict(kernel) for kernel in compile_for(arch, getattr(module, name), *args, **choice)]
    except Exception:
        return traceback.format_exc()[-4000:]


def _serve():
    """Forks for each request, as importing torch and hashing Triton take longer than most compilations."""
    from triton.runtime.cache import triton_key

    import_source_tree()
    for module in "torch.fx.experimental.symbolic_shapes", "triton.experimental.gluon":  # Most requests need these.
        importlib.import_module(module)
    triton_key()
    gc.freeze()
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for request in sys.stdin:
        if os.fork() == 0:
            print(json.dumps(_reply(*json.loads(request))), file=replies, flush=True)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps(f"the compiler crashed with status {status}"), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
