"""Runs the source of a warp-specialised Gluon kernel on the CPU, as Gluon has no interpreter.

A partition is a thread, and a tile a torch tensor. It checks the arithmetic and the protocol between partitions:
shared memory starts as NaN, a load spoils its target at once and lands only when it is waited for, and a store or an
asynchronous product reads its operands only then. It knows nothing of layouts, fences or races inside a partition.
"""

import random
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.nn.functional as F
import triton.language as tl


class Tile(torch.Tensor):
    def to(self, dtype, bitcast=False):
        return self.view(dtype) if bitcast else super().to(dtype)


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
        memory[index] = value[mask]


class Shared:
    def __init__(self, data):
        self.data, self.dtype = data, data.dtype

    def index(self, i):
        return Shared(self.data[i])

    def reshape(self, shape):
        return Shared(self.data.view(shape))

    def permute(self, order):
        return Shared(self.data.permute(order))

    def load(self, layout):
        return tile(self.data.clone())

    def store(self, value):
        assert (value.shape, value.dtype) == (self.data.shape, self.dtype)
        self.data.copy_(value)


class Barrier:
    def __init__(self):
        self.changed, self.phase, self.bytes, self.copies = threading.Condition(), 0, 0, []

    def init(self, count):
        self.count = self.pending = count

    def arrive(self, expected=0, pred=True):
        if pred:
            with self.changed:
                self.pending, self.bytes = self.pending - 1, self.bytes + expected
                assert self.pending >= 0, "too many arrivals in one phase"
                self._advance()

    def _advance(self):
        if self.pending == 0 and self.bytes == 0:
            self.phase, self.pending = self.phase ^ 1, self.count
        self.changed.notify_all()

    def _passed(self, parity):
        while self.phase == parity and self.copies:
            target, source = self.copies.pop()
            target.copy_(source)
            self.bytes -= target.nbytes
            self._advance()
        return self.phase != parity

    def wait(self, parity):
        time.sleep(random.choice([0, 0, 0.02]))  # so that each partition is at times the slow one
        with self.changed:
            assert self.changed.wait_for(lambda: self._passed(int(parity)), timeout=20), "deadlock"


def _window(descriptor, at):
    spans = tuple(slice(int(start), int(start) + size) for start, size in zip(at, descriptor.block_shape, strict=True))
    return descriptor.base.as_strided(descriptor.shape, descriptor.strides)[spans]


def _tma_load(descriptor, at, barrier, target, pred=True):
    if pred:
        window = _window(descriptor, at)
        padding = [
            n for axis in reversed(range(window.ndim)) for n in (0, target.data.shape[axis] - window.shape[axis])
        ]
        with barrier.changed:
            barrier.copies.append((target.data.fill_(torch.nan), F.pad(window, padding)))
            barrier.changed.notify_all()


_stores = threading.local()


def _tma_store(descriptor, at, source):
    vars(_stores).setdefault("pending", []).append((_window(descriptor, at), source.data))


def _store_wait(pendings):
    for window, source in vars(_stores).pop("pending", []):
        window.copy_(source[tuple(map(slice, window.shape))])


def _mma(a, b, acc, use_acc=True, is_async=False):
    def product():
        left = a.data if isinstance(a, Shared) else a
        assert left.dtype == b.dtype
        return tile(left.float() @ b.data.float() + acc * use_acc).to(acc.dtype)

    return product if is_async else product()


def _allocate(dtype, shape, layout, value=None):
    if dtype == torch.int64:
        return types.SimpleNamespace(index=[Barrier() for _ in range(shape[0])].__getitem__)
    return Shared(torch.full(shape, torch.nan, dtype=dtype) if value is None else value.clone())


def _specialise(partitions, warps, registers):
    with ThreadPoolExecutor(len(partitions)) as pool:
        for running in [pool.submit(function, *args) for function, args in partitions]:
            running.result()


def _masked(asm, constraints, args, dtype, is_pure, pack):
    """The one piece of assembly that we use: set.<comparison>, then and."""
    return torch.where(getattr(torch, asm.split("set.")[1][:2])(*args[1:]), args[0], 0)


def _nothing(*args, **kwargs):
    return None


def _elementwise(function):
    return lambda *args, **_: function(*map(tile, args))


def run(kernel, device, grid, *args, num_warps, maxnreg, **constants):
    """Stands in for `launch`."""
    language = types.SimpleNamespace(
        **{name: getattr(torch, name) for name in ("float16", "float32", "int32", "int64", "full_like", "sum")},
        **{name: _elementwise(getattr(torch, name)) for name in ("abs", "exp", "exp2", "log", "rsqrt", "where")},
        **{name: _elementwise(getattr(torch, name)) for name in ("maximum", "minimum")},
        **dict.fromkeys(["DotOperandLayout", "SliceLayout", "debug_barrier"], _nothing),
        PropagateNan=tl.PropagateNan,
        allocate_shared_memory=_allocate,
        arange=lambda start, end, layout: tile(torch.arange(start, end, dtype=torch.int32)),
        associative_scan=lambda x, axis, add: x.cumsum(axis),
        cast=tile,
        cdiv=lambda a, b: -(-a // b),
        constexpr=int,
        convert_layout=lambda x, layout, assert_trivial: x,
        inline_asm_elementwise=_masked,
        load=Pointer.load,
        static_range=range,
        store=Pointer.store,
        tensor=Tile,
        warp_specialize=_specialise,
        zeros=lambda shape, dtype, layout: tile(torch.zeros(shape), dtype),
    )
    replaced = {
        "gl": language,
        "tl": language,
        "_tma_load": _tma_load,
        "_tma_store": _tma_store,
        "tma": types.SimpleNamespace(store_wait=_store_wait),
        "mbarrier": types.SimpleNamespace(**vars(Barrier), expect=Barrier.arrive, MBarrierLayout=_nothing),
        "fence_async_shared": _nothing,
        "warpgroup_mma": _mma,
        "warpgroup_mma_wait": lambda _, deps: deps[0]() if len(deps) == 1 else [product() for product in deps],
    }

    def plain(value):
        """A kernel's argument or global, as the model takes it."""
        if isinstance(value, tl.constexpr):
            return value.value
        if isinstance(value, tl.dtype):
            return {"fp32": torch.float32}[value.name]
        if isinstance(value, torch.Tensor):
            return Pointer(value)
        if isinstance(value, tuple):
            return tuple(map(plain, value))
        if hasattr(value, "block_shape") and hasattr(value, "base"):
            return types.SimpleNamespace(**vars(value), dtype=value.base.dtype)
        if isinstance(function := getattr(value, "fn", None), types.FunctionType):
            used = {
                name: function.__globals__[name] for name in function.__code__.co_names & function.__globals__.keys()
            }
            scope = {name: replaced[name] if name in replaced else plain(found) for name, found in used.items()}
            return types.FunctionType(function.__code__, scope, argdefs=plain(function.__defaults__))
        return value

    for program in range(grid[0]):
        language.program_id = lambda axis, program=program: tile(program)
        plain(kernel)(*plain(args), **constants)
