"""Runs the source of a Gluon kernel on the CPU, as Gluon has no interpreter.

A tile is a torch tensor. Beside the arithmetic, the model checks how a kernel hands shared memory to the tensor cores
and the copy engine, and takes it back: the compiler does not. It knows nothing of layouts.
"""

import types

import torch
import torch.nn.functional as F
import triton.language as tl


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
        self.tensor, self.offset = tensor, offset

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
    """A view of a buffer. `uses` is the buffer's: what has touched it that some thread may not know to be over."""

    def __init__(self, data, uses):
        self.data, self.uses, self.dtype, self.shape = data, uses, data.dtype, data.shape

    def reshape(self, shape):
        return Shared(self.data.view(shape), self.uses)

    def permute(self, order):
        return Shared(self.data.permute(order), self.uses)

    def slice(self, start, length):
        return Shared(self.data[start : start + length], self.uses)

    def use(self, use, unless):
        assert not self.uses & unless, f"{use} races with {self.uses & unless}"
        self.uses.add(use)

    def load(self, layout):
        self.use("read", {"loading"})
        return tile(self.data.clone())

    def store(self, value):
        assert (value.shape, value.dtype) == (self.shape, self.dtype)
        self.use("written", _ASYNCHRONOUS)
        self.data.copy_(value)


_ASYNCHRONOUS = {"loading", "storing", "multiplying", "waited for"}


class Barrier:
    def __init__(self):
        self.phase, self.bytes, self.targets = 0, None, []

    def expect(self, count, pred=True):
        if pred:
            assert self.bytes is None, "two arrivals in one phase"
            self.bytes = count

    def wait(self, parity):
        if self.phase == parity:
            assert self.bytes == sum(target.data.nbytes for target in self.targets), "deadlock"
            for target in self.targets:
                target.uses.remove("loading")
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

    def __init__(self):
        self.buffers = []

    def allocate(self, dtype, shape, layout, value=None):
        if dtype == torch.int64:
            return Barrier()
        self.buffers.append(Shared(torch.full(shape, torch.nan, dtype=dtype), set()))
        if value is not None:
            self.buffers[-1].store(value)
        return self.buffers[-1]

    def _turn(self, use, into=None):
        for buffer in self.buffers:
            if use in buffer.uses:
                buffer.uses.remove(use)
                buffer.uses.update([into] if into else [])

    def fence(self):
        self._turn("written", "fenced")

    def barrier(self):
        for use in "read", "fenced", "waited for":
            self._turn(use)

    def tma_load(self, descriptor, at, barrier, target, pred=True):
        if pred:
            target.use("loading", {"read", "written", "fenced", *_ASYNCHRONOUS})
            window = _window(descriptor, at)
            gaps = [(0, whole - part) for whole, part in zip(target.shape, window.shape, strict=True)]
            target.data.copy_(F.pad(window, sum(reversed(gaps), ())))
            barrier.targets.append(target)

    def tma_store(self, descriptor, at, source):
        source.use("storing", {"written", "fenced", "loading"})
        window = _window(descriptor, at)
        window.copy_(source.data[tuple(map(slice, window.shape))])

    def store_wait(self, pending):
        assert pending == 0
        self._turn("storing", "waited for")

    def mma(self, a, b, acc, use_acc=True, is_async=False):
        assert a.dtype == b.dtype
        for operand in a, b:
            if isinstance(operand, Shared):
                operand.use("multiplying", {"written", "fenced", "loading"})
        result = tile(a.data.float() @ b.data.float()) + (acc[0] if isinstance(acc, list) else acc) * use_acc
        return [result] if is_async else self.mma_wait(0, [[result]])

    def mma_wait(self, pending, results):
        assert pending == 0
        self._turn("multiplying", "waited for")
        return results[0][0] if len(results) == 1 else [result for (result,) in results]

    def exit(self):
        assert not any(buffer.uses & {"loading", "storing", "multiplying"} for buffer in self.buffers)


def _assembly(asm, constraints, args, dtype, is_pure, pack):
    """A comparison that masks, or a cast."""
    if "set." in asm:
        return torch.where(getattr(torch, asm.split("set.")[1][:2])(*args[1:]), args[0], 0)
    return args[0].to(dtype)


def _nothing(*args, **kwargs):
    return None


def _elementwise(function):
    return lambda *args, **_: function(*map(tile, args))


def _names(program, index, count):
    """What a kernel's global names stand for."""
    language = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("bfloat16", "float16", "float32", "int32", "int64", "sum", "max")},
        **{name: _elementwise(getattr(torch, name)) for name in ("abs", "exp", "exp2", "rsqrt", "where")},
        **{name: _elementwise(getattr(torch, name)) for name in ("maximum", "minimum")},
        **dict.fromkeys(["DotOperandLayout", "SliceLayout", "SwizzledSharedLayout"], _nothing),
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
        inline_asm_elementwise=_assembly,
        join=lambda a, b: torch.stack([a, b], -1),
        load=Pointer.load,
        num_programs=lambda axis: count,
        program_id=lambda axis: tile(index),
        range=lambda *bounds, **_: range(*bounds),
        reduce=lambda tiles, axis, add: [x.sum(axis) for x in tiles],
        static_range=range,
        store=Pointer.store,
        uint32=torch.int32,
        zeros=lambda shape, dtype, layout: tile(torch.zeros(shape), dtype),
    )
    return {
        "gl": language,
        "tl": language,
        "_tma_load": program.tma_load,
        "_tma_store": program.tma_store,
        "tma": program,
        "mbarrier": types.SimpleNamespace(**vars(Barrier), init=_nothing, MBarrierLayout=_nothing),
        "fence_async_shared": program.fence,
        "mma_v2": lambda a, b, acc: a.float() @ b.float() + acc,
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
    if isinstance(value, torch.Tensor):
        return Pointer(value)
    if isinstance(value, tuple):
        return tuple(_plain(item, names) for item in value)
    if isinstance(value, types.ModuleType):
        return _Module(value, names)
    if hasattr(value, "block_shape") and hasattr(value, "base"):
        return types.SimpleNamespace(**vars(value), dtype=value.base.dtype)
    if isinstance(function := getattr(value, "fn", None), types.FunctionType):
        used = function.__code__.co_names & function.__globals__.keys()
        scope = {name: names[name] if name in names else _plain(function.__globals__[name], names) for name in used}
        return types.FunctionType(function.__code__, scope, argdefs=_plain(function.__defaults__, names))
    return value


def run(kernel, device, grid, *args, num_warps=4, num_stages=1, **constants):
    """Stands in for `launch`."""
    for index in range(grid[0]):
        program = Program()
        names = _names(program, index, grid[0])
        _plain(kernel, names)(*_plain(args, names), **constants)
        program.exit()
