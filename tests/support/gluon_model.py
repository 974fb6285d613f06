"""Runs the source of a Gluon kernel on the CPU, as Gluon has no interpreter.

A tile is a torch tensor. Beside the arithmetic, the model checks how a kernel hands shared memory to the tensor cores
and the copy engine, and takes it back: the compiler does not. It knows nothing of layouts.
"""

import collections
import functools
import itertools
import re
import types

import torch
import torch.nn.functional as F
import triton.language as tl

from support.turns import Turns

is_allowed = False  # True while a test that is marked `gluon_model` runs.


class Tile(torch.Tensor):
    type = types.SimpleNamespace(layout=None)

    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else super().to(dtype)

    def __iadd__(self, other):  # a kernel's values never change in place
        return self + other

    def __isub__(self, other):
        return self - other

    def __imul__(self, other):
        return self * other


def tile(value, dtype=None):
    return torch.as_tensor(value, dtype=dtype).as_subclass(Tile)


class Pointer:
    def __init__(self, tensor, offset=0):
        self.tensor, self.offset, self.dtype = tensor, offset, types.SimpleNamespace(element_ty=tensor.dtype)

    def to(self, dtype):
        return tile(self.offset, dtype)

    def __add__(self, offset):
        return Pointer(self.tensor, self.offset + offset)

    def _select(self, mask):
        offset, mask = torch.broadcast_tensors(torch.as_tensor(self.offset), torch.as_tensor(mask))
        memory = self.tensor.new_empty(0).set_(self.tensor.untyped_storage())
        return memory, offset[mask] + self.tensor.storage_offset(), mask

    def load(self, mask=True, other=0):
        memory, index, mask = self._select(mask)
        return tile(memory.new_full(mask.shape, other).masked_scatter(mask, memory[index]))

    def store(self, value, mask=True):
        memory, index, mask = self._select(mask)
        memory[index] = value.expand(mask.shape)[mask].to(memory.dtype)


class Shared:
    """A view of a buffer. `uses` is the buffer's: what has touched it, from which partition of the warps, that some
    thread may not know to be over."""

    def __init__(self, program, data, uses):
        self.program, self.data, self.uses, self.dtype, self.shape = program, data, uses, data.dtype, data.shape
        self.stages = {}

    def index(self, stage):
        stage = int(stage)
        if stage not in self.stages:
            self.stages[stage] = self.program.adopt(self.data[stage])
        return self.stages[stage]

    def reshape(self, shape):
        return Shared(self.program, self.data.view(shape), self.uses)

    def permute(self, order):
        return Shared(self.program, self.data.permute(order), self.uses)

    def slice(self, start, length, dim=0):
        return Shared(self.program, self.data.narrow(dim, start, length), self.uses)

    def use(self, use, unless, unless_by_others=()):
        """Within a partition, the compiler puts barriers between plain loads and stores."""
        me = self.program.turns.current
        races = {other for other, who in self.uses if other in unless or (who != me and other in unless_by_others)}
        assert not races, f"{use} races with {races}"
        self.uses.add((use, me))

    def load(self, layout):
        self.use("read", {"loading"}, {"written", "fenced"})
        return tile(self.data.clone())

    def store(self, value):
        assert (value.shape, value.dtype) == (self.shape, self.dtype)
        self.use("written", _ASYNCHRONOUS, {*_READ, "written", "fenced"})
        self.data.copy_(value)


_READ = {"read", "read and fenced"}
_STORED = {"written", "unfenced", "fenced"}
_ASYNCHRONOUS = {"loading", "storing", "multiplying", "waited for"}


class Barrier:
    def __init__(self, turns):
        self.turns, self.phase, self.bytes, self.targets = turns, 0, None, []

    def expect(self, count, pred=True):
        if pred:
            assert self.bytes is None, "two arrivals in one phase"
            self.bytes = count

    def wait(self, parity):
        self.turns.wait_until(lambda: self.phase != parity or self.bytes == sum(t.data.nbytes for t in self.targets))
        if self.phase == parity:
            for target in self.targets:
                target.uses -= {use for use in target.uses if use[0] == "loading"}
            self.phase, self.bytes, self.targets = self.phase ^ 1, None, []
        assert self.bytes is None, "the wait is for a phase that has passed"


def _window(descriptor, at):
    """The part of a block that is inside the tensor."""
    at, shape, strides = list(map(int, at)), list(descriptor.shape), descriptor.strides
    sizes = [max(0, min(size, end - start)) for size, start, end in zip(descriptor.block_shape, at, shape, strict=True)]
    offset = sum(start * stride for start, stride in zip(at, strides, strict=True))
    offset = offset * descriptor.base.itemsize % 2**64 // descriptor.base.itemsize  # ragged descriptors wrap around
    strides = [stride if size > 1 else 0 for size, stride in zip(sizes, strides, strict=True)]
    return descriptor.base.as_strided(sizes, strides, descriptor.base.storage_offset() + offset)


class Program:
    """One program's shared memory, and the operations on it."""

    def __init__(self, warps):
        self.buffers, self.turns, self.warps = [], Turns(), [warps]
        self.arrived = collections.defaultdict(list)  # the partitions that each named barrier has counted
        self.copies = [[]]  # the targets of unfinished `cp.async`, in groups
        self.products = collections.defaultdict(list)  # the operands of each partition's unfinished products

    def adopt(self, data):
        self.buffers.append(Shared(self, data, set()))
        return self.buffers[-1]

    def allocate(self, dtype, shape, layout, value=None):
        if dtype == torch.int64:
            barriers = [Barrier(self.turns) for _ in range(shape[0])]
            return barriers[0] if len(shape) == 1 else types.SimpleNamespace(index=barriers.__getitem__, shape=shape)
        buffer = self.adopt(torch.full(shape, torch.nan if dtype.is_floating_point else -(2**30), dtype=dtype))
        if value is not None:
            buffer.store(value)
        return buffer

    def _turn(self, use, into=None):
        me = self.turns.current
        for buffer in self.buffers:
            if (use, me) in buffer.uses:
                buffer.uses.remove((use, me))
                buffer.uses.update([(into, me)] if into else [])

    def fence(self):
        self._turn("written", "fenced")
        self._turn("unfenced", "fenced")
        self._turn("read", "read and fenced")
        self._turn("owed a fence")
        for buffer in self.buffers:  # What another partition stored before it came to a barrier.
            buffer.uses -= {use for use in buffer.uses if use[0] == "unfenced"}

    def barrier(self):
        self._turn("written", "unfenced")  # Other threads may now load it, but not yet the tensor cores or TMA.
        me = self.turns.current
        for buffer in self.buffers:  # Another partition may now store there, but its TMA copy could overtake the load.
            if ("read", me) in buffer.uses:
                buffer.uses.update(("owed a fence", other) for other in range(len(self.warps)) if other != me)
        for use in "read", "read and fenced", "fenced", "waited for":
            self._turn(use)

    def tma_load(self, descriptor, at, barrier, target, pred=True):
        if pred:
            assert ("owed a fence", self.turns.current) not in target.uses, "loading races with another's read"
            target.use("loading", {*_READ, *_STORED, *_ASYNCHRONOUS})
            window = _window(descriptor, at)
            gaps = [(0, whole - part) for whole, part in zip(target.shape, window.shape, strict=True)]
            target.data.copy_(F.pad(window, sum(reversed(gaps), ())))
            barrier.targets.append(target)

    def tma_store(self, descriptor, at, source):
        source.use("storing", {*_STORED, "loading"})
        window = _window(descriptor, at)
        window.copy_(source.data[tuple(map(slice, window.shape))])

    def async_load(self, target, pointer, mask=None, cache_modifier=""):
        """Unlike the copy engine, it needs no fence after a store."""
        target.use("loading", {*_READ, *_ASYNCHRONOUS}, {"written", "fenced"})
        target.data.copy_(pointer.load(True if mask is None else mask))
        self.copies[-1].append(target)

    def commit_group(self):
        self.copies.append([])

    def wait_group(self, pending):
        """What a thread has copied is then as if it had stored it."""
        while len(self.copies) > pending + 1:
            for target in self.copies.pop(0):
                target.uses.remove(("loading", self.turns.current))
                target.uses.add(("written", self.turns.current))

    def store_wait(self, pending):
        assert pending == 0
        self._turn("storing", "waited for")

    def mma(self, a, b, acc, use_acc=True, is_async=False):
        assert a.dtype == b.dtype
        operands = [operand for operand in (a, b) if isinstance(operand, Shared)]
        for operand in operands:
            operand.use("multiplying", {*_STORED, "loading"})
        self.products[self.turns.current].append(operands)
        result = tile(a.data.float() @ b.data.float()) + (acc[0] if isinstance(acc, list) else acc) * use_acc
        return [result, operands] if is_async else self.mma_wait(0, [[result, operands]])

    def mma_wait(self, pending, results):
        unfinished = self.products[self.turns.current]
        del unfinished[: len(unfinished) - pending]
        assert not any(operands is own for operands in unfinished for _, own in results), "a result is not ready"
        self._turn("multiplying", "waited for")
        for operand in itertools.chain(*unfinished):
            operand.uses.add(("multiplying", self.turns.current))
        return results[0][0] if len(results) == 1 else [result for result, _ in results]

    def arrive(self, name, threads):
        arrived = self.arrived[name]
        assert self.turns.current not in arrived, "two arrivals at a named barrier"
        self.barrier()
        arrived.append(self.turns.current)
        if 32 * sum(self.warps[partition] for partition in arrived) == threads:
            del self.arrived[name]

    def sync(self, name, threads):
        arrived = self.arrived[name]
        self.arrive(name, threads)
        self.turns.wait_until(lambda: self.arrived[name] is not arrived)

    def assembly(self, asm, constraints, args, dtype, is_pure, pack):
        """A named barrier, a choice, a comparison that masks, a transposition, a cast, or a prefetch."""
        if named := re.match(r"barrier\.(arrive|sync)\.aligned \$1, (\d+)", asm):
            return getattr(self, named[1])(int(args[0]), int(named[2]))
        if "movmatrix" in asm:
            return args[0].unflatten(1, (-1, 8)).unflatten(0, (-1, 8)).transpose(1, 3).reshape(args[0].shape)
        if "selp." in asm:
            return torch.where(args[0] != 0, *args[1:])
        if asm.startswith("set.lt."):
            return (args[0] < args[1]).to(dtype)
        if "set." in asm:
            return torch.where(getattr(torch, asm.split("set.")[1][:2])(*args[1:]), args[0], 0)
        return args[0].to(dtype)

    def warp_specialize(self, partitions, warps, registers):
        self.warps += warps
        self.turns.run([functools.partial(torch.no_grad()(function), *args) for function, args in partitions])

    def exit(self):
        assert not any(self.arrived.values())
        races = {use for buffer in self.buffers for use, _ in buffer.uses} & {"loading", "storing", "multiplying"}
        assert not races, f"the program's end races with {races}"


def _nothing(*args, **kwargs):
    return None


def _tf32(x):
    """The tensor cores ignore a float32's last 13 bits."""
    return (x.float().contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def _elementwise(function):
    return lambda *args, **_: function(*map(tile, args))


def _names(program, index, count):
    """What a kernel's global names stand for."""
    language = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "int32", "int64", "sum")},
        **{name: _elementwise(getattr(torch, name)) for name in ("abs", "exp", "exp2", "rsqrt", "where")},
        maximum=lambda x, y, propagate_nan=None: torch.maximum(tile(x), tile(y)),
        minimum=_elementwise(torch.minimum),
        **dict.fromkeys(["BlockedLayout", "DotOperandLayout", "SliceLayout", "SwizzledSharedLayout"], _nothing),
        NVMMASharedLayout=_nothing,
        NVMMADistributedLayout=_nothing,
        DistributedLinearLayout=_nothing,
        constexpr=lambda value: value,
        fma=lambda x, y, z: (x.double() * y + z).to(x.dtype),
        PropagateNan=tl.PropagateNan,
        allocate_shared_memory=program.allocate,
        arange=lambda start, end, layout: tile(torch.arange(start, end, dtype=torch.int32)),
        associative_scan=lambda x, axis, add: x.cumsum(axis),
        cast=tile,
        cdiv=lambda a, b: -(-a // b),
        condition=lambda holds, disable_licm: holds,
        convert_layout=lambda x, layout, assert_trivial=False: x,
        debug_barrier=program.barrier,
        full=lambda shape, value, dtype, layout: tile(torch.full(shape, value, dtype=dtype)),
        inline_asm_elementwise=program.assembly,
        join=lambda a, b: torch.stack([a, b], -1),
        load=Pointer.load,
        max=lambda x, axis=(): x.amax(axis),
        num_warps=lambda: program.warps[program.turns.current],
        num_programs=lambda axis: count,
        program_id=lambda axis: tile(index),
        range=lambda *bounds, **_: range(*bounds),
        reduce=lambda tiles, axis, add: [x.sum(axis) for x in tiles],
        split=lambda x: x.unbind(-1),
        static_range=range,
        store=Pointer.store,
        to_tensor=tile,
        uint32=torch.int32,
        warp_specialize=program.warp_specialize,
        zeros=lambda shape, dtype, layout: tile(torch.zeros(shape), dtype),
    )
    return {
        "gl": language,
        "tl": language,
        "tma_load": program.tma_load,
        "tma_store": program.tma_store,
        "cp_async": program.async_load,
        "async_copy": program,
        **dict.fromkeys(["wait_for_previous_kernel", "wait_unless_joining", "outlast_previous_kernel"], _nothing),
        "keep_order": _nothing,
        "tma": program,
        "mbarrier": types.SimpleNamespace(**vars(Barrier), init=_nothing, MBarrierLayout=_nothing),
        "fence_async_shared": program.fence,
        "mma_v2": lambda a, b, acc, input_precision=None: (_tf32(a) @ _tf32(b) + acc).to(acc.dtype),
        "warpgroup_mma": program.mma,
        "warpgroup_mma_wait": program.mma_wait,
    }


class _Module:
    def __init__(self, module, names):
        self.module, self.names = module, names

    def __getattr__(self, name):
        return _plain(getattr(self.module, name), self.names)


def _plain(value, names):
    """A kernel's argument or global, as the model takes it."""
    if isinstance(value, tl.constexpr):
        return value.value
    if isinstance(value, tl.dtype):
        return getattr(torch, value.codegen_name())
    if isinstance(value, torch.Tensor):
        return Pointer(value)
    if hasattr(value, "gluon_layout") and isinstance(value, tuple):
        return types.SimpleNamespace(**value._asdict(), layout=None, dtype=value.base.dtype)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)([_plain(item, names) for item in value])
    if isinstance(value, types.ModuleType):
        return _Module(value, names)
    if isinstance(function := getattr(value, "fn", None), types.FunctionType):
        used = function.__code__.co_names & function.__globals__.keys()
        scope = {name: names[name] if name in names else _plain(function.__globals__[name], names) for name in used}
        return types.FunctionType(function.__code__, scope, argdefs=_plain(function.__defaults__, names))
    return value


def run(kernel, grid, *args, num_warps=4, num_stages=1, maxnreg=None, launch_pdl=False, **constants):
    """Stands in for a launch."""
    for index in range(grid[0]):
        program = Program(num_warps)
        names = _names(program, index, grid[0])
        _plain(kernel, names)(*_plain(args, names), **constants)
        program.exit()
