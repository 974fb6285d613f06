"""Turning one run of a host function into a small Python program that repeats it for other tensors.

The function gets a `TracedTensor` for each tensor. Sizes, strides and addresses come back from it as `TracedInt`s.
Arithmetic on those becomes a line of the program, and each comparison becomes a guard: the program returns `MISS`
unless the comparison comes out as it did. So the program serves every length that takes the same branches.

A traced function keeps to three rules:

- It uses a tensor's methods, never a function of `torch`, and hands anything else to `untraced`.
- It calls `int` on a size that it compiles for or keeps. That guards on the value.
- Apart from its tensors, it reads only what is in the key of `replay`, or what it gets through `observed`.
"""

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MISS = object()
Program = Callable[[Sequence[Any]], Any]
_VARIABLE = re.compile(r"\bv\d+\b")
# Methods that read no element, so that they need not wait for a launch.
_FACTS = {"data_ptr", "element_size", "is_contiguous", "is_floating_point", "numel", "stride"}
_VIEWS = {"__getitem__", "split_with_sizes", "view"}
_ALLOCATIONS = {"new_empty", "new_empty_strided", "new_zeros"}


class _Line(NamedTuple):
    targets: tuple[str, ...]  # The variables that it assigns.
    code: str
    is_optional: bool  # It has no effect, and may go if nothing reads its targets.


class Trace:
    """The program so far. Whatever depends on the inputs' shapes alone comes first, so that a miss wastes little."""

    def __init__(self) -> None:
        self._early: list[_Line] = []
        self._late: list[_Line] = []
        self._launches: list[_Line] = []  # They wait until something reads a tensor's elements.
        self._late_variables: set[str] = set()
        self._constants: dict[str, Any] = {"MISS": MISS}
        self._known: dict[str, Any] = {}  # The result of each pure expression, and each guard.
        self._clear: dict[int, dict[str, None]] = {}  # The variables for each mask, in order.
        self._count = 0
        self._has_written = False
        self._has_launched = False
        self._may_miss_after_a_launch = False

    def constant(self, value: Any) -> str:
        if value is None or type(value) in (bool, int):
            return f"({value})" if value and value < 0 else repr(value)
        if type(value) is tuple and all(type(item) is int for item in value):
            return repr(value)  # Equal tuples are spelt alike, so that a view is made once.
        name = f"c{id(value)}"
        self._constants[name] = value
        return name

    def code(self, value: Any) -> str:
        """An expression for `value`, which may be a tuple or a list of traced and other things."""
        if isinstance(value, Traced):
            return value.name
        if not isinstance(value, (tuple, list)) or trace_of(value) is None:
            assert not isinstance(value, Tensor), "a traced function used a tensor that it was not given"
            return self.constant(value)
        items = "".join(f"{self.code(item)}, " for item in value)
        if hasattr(value, "_fields"):
            return f"{self.constant(type(value))}({items})"
        return f"[{items}]" if isinstance(value, list) else f"({items})"

    def _add(self, count: int, code: str, is_optional: bool, is_early: bool) -> tuple[str, ...]:
        targets = tuple(f"v{self._count + n}" for n in range(count))
        self._count += count
        is_early = is_early and self._late_variables.isdisjoint(_VARIABLE.findall(code))
        (self._early if is_early else self._late).append(_Line(targets, code, is_optional))
        self._late_variables.update(() if is_early else targets)
        return targets

    def guard(self, condition: str) -> None:
        if condition not in self._known:
            assert not self._has_written, "after a write in place, a miss would repeat the write"
            self._known[condition] = True
            is_late = not self._late_variables.isdisjoint(_VARIABLE.findall(condition))
            self._may_miss_after_a_launch |= is_late and self._has_launched
            self._add(0, f"if not ({condition}): return MISS", is_optional=False, is_early=True)

    def guard_clear(self, name: str, mask: int) -> None:
        """None of these bits may be set. A program tests all of its inputs' numbers with one mask at once."""
        if name in self._late_variables:
            self.guard(f"not {name} & {mask}")
        else:
            assert not self._has_written
            self._clear.setdefault(mask, {})[name] = None

    def pure(self, code: str, value: Any, is_early: bool = True) -> Any:
        """Traces `value`, which `code` gives each time that it runs."""
        if code not in self._known:
            self._known[code] = self.wrap(self._add(1, code, True, is_early)[0], value)
        return self._known[code]

    def allocation(self, code: str, tensor: Tensor) -> "TracedTensor":
        return TracedTensor(self, self._add(1, code, is_optional=True, is_early=False)[0], tensor, is_input=False)

    def effect(self, code: str) -> str:
        """`code` may read or write any tensor. Returns the variable that has its result."""
        self._has_launched |= bool(self._launches)
        self._late += self._launches
        self._launches = []
        return self._add(1, code, is_optional=False, is_early=False)[0]

    def launch(self, code: str) -> None:
        self._launches.append(_Line((), code, is_optional=False))

    def prelude(self, code: str) -> None:
        """A statement that runs once, before anything is allocated."""
        if code not in self._known:
            self._known[code] = True
            self._add(0, code, is_optional=False, is_early=True)

    def seal(self) -> None:
        self._has_written = True

    def wrap(self, name: str, value: Any) -> Any:
        """What stands for `value` in the traced function. A value of any other kind is guarded, and stays as it is."""
        if isinstance(value, Tensor):
            return TracedTensor(self, name, value, is_input=False)
        if type(value) is int:
            return TracedInt(self, name, value)
        if isinstance(value, tuple):
            names = self._add(len(value), f"{name}[0]" if len(value) == 1 else name, bool(value), is_early=True)
            return tuple(map(self.wrap, names, value))
        self.guard(f"{name} == {self.constant(value)}")
        return value

    def inputs(self, tensors: Sequence[Tensor | None]) -> list["TracedTensor | None"]:
        names = self._add(len(tensors), "tensors" if len(tensors) > 1 else "tensors[0]", True, is_early=True)
        return [
            t if t is None else TracedTensor(self, n, t, is_input=True) for n, t in zip(names, tensors, strict=True)
        ]

    def program(self, result: Any, function: Program) -> Program:
        """Where a miss could repeat a write in place, it only tests the early guards, and then calls `function`."""
        for mask, names in self._clear.items():
            self._add(0, f"if ({' | '.join(names)}) & {mask}: return MISS", is_optional=False, is_early=True)
        kept, lines = [f"return {self.code(result)}"], self._early + self._late + self._launches
        if self._has_written and self._may_miss_after_a_launch:
            kept, lines = [f"return {self.constant(function)}(tensors)"], self._early
        needed = set(_VARIABLE.findall(kept[0]))
        for targets, code, is_optional in reversed(lines):
            if not is_optional or needed.intersection(targets):
                needed.update(_VARIABLE.findall(code))
                kept.append(f"{', '.join(targets)} = {code}" if targets else code)
        source = "\n    ".join(["def program(tensors):", *reversed(kept)])
        exec(source, self._constants)  # It holds only our own names and integers. Other values are in the constants.
        self._known.clear()  # Those values refer to this trace, and their tensors would wait for the garbage collector.
        self._constants["program"].source = source
        return self._constants["program"]  # type: ignore[no-any-return]


class Traced:
    """A value of this run, and the program's variable for it. One of this class itself can only be returned."""

    __hash__ = None  # type: ignore[assignment]  # So that none stays behind in a cache.

    def __init__(self, trace: Trace, name: str, value: Any) -> None:
        self.trace, self.name, self.value = trace, name, value

    def __repr__(self) -> str:
        return repr(self.value)


def _arithmetic(sign: str, function: Callable[[int, int], int]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def apply(trace: Trace, a: Any, b: Any) -> Any:
        left, right, value = trace.code(a), trace.code(b), function(real(a), real(b))
        assert type(value) is int, "call int() on a size before it meets a float"
        return trace.pure(f"{left} {sign} {right}", value) if _VARIABLE.search(f"{left} {right}") else value

    return (lambda self, other: apply(self.trace, self, other)), (lambda self, other: apply(self.trace, other, self))


def _comparison(sign: str, function: Callable[[int, int], bool]) -> Callable[..., bool]:
    def compare(self: "TracedInt", other: Any) -> bool:
        holds, other_name = function(self.value, real(other)), self.trace.code(other)
        if self.name != other_name and _VARIABLE.search(f"{self.name} {other_name}"):
            self.trace.guard(f"{'' if holds else 'not '}{self.name} {sign} {other_name}")
            if sign in ("==", "!=") and self.value == real(other) and _VARIABLE.match(self.name):
                self.name = other_name  # From here on the two are one, which spares the program some work.
        return holds

    return compare


class TracedInt(Traced):
    __add__, __radd__ = _arithmetic("+", operator.add)
    __sub__, __rsub__ = _arithmetic("-", operator.sub)
    __mul__, __rmul__ = _arithmetic("*", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic("//", operator.floordiv)
    __mod__, __rmod__ = _arithmetic("%", operator.mod)
    __and__, __rand__ = _arithmetic("&", operator.and_)
    __or__, __ror__ = _arithmetic("|", operator.or_)
    __lshift__, __rlshift__ = _arithmetic("<<", operator.lshift)
    __eq__, __ne__ = _comparison("==", operator.eq), _comparison("!=", operator.ne)
    __lt__, __le__ = _comparison("<", operator.lt), _comparison("<=", operator.le)
    __gt__, __ge__ = _comparison(">", operator.gt), _comparison(">=", operator.ge)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __index__(self) -> int:
        _ = self == self.value
        return self.value  # type: ignore[no-any-return]

    def bit_length(self) -> Any:
        return self.trace.pure(f"({self.name}).bit_length()", self.value.bit_length())


class TracedTensor(Traced):
    def __init__(self, trace: Trace, name: str, value: Tensor, is_input: bool) -> None:
        super().__init__(trace, name, value)
        # An input's dtype is in the key of `replay`. Any other tensor's follows from the inputs', as do the next two.
        self.dtype, self.itemsize, self.device, self.ndim = value.dtype, value.itemsize, value.device, value.ndim
        self.is_cpu, self.is_new = value.is_cpu, False
        if is_input:
            trace.guard(f"{name}.device == {trace.constant(value.device)} and {name}.ndim == {value.ndim}")

    def __getitem__(self, index: Any) -> Any:
        return self._call("__getitem__", index)

    def __getattr__(self, name: str) -> Any:
        if callable(attribute := getattr(self.value, name)):
            return lambda *args, **keywords: self._call(name, *args, **keywords)
        return self.trace.pure(f"{self.name}.{name}", attribute, is_early=not isinstance(attribute, Tensor))

    def stride(self, axis: int | None = None) -> Any:
        strides = self._call("stride")
        return strides if axis is None else strides[axis]

    def is_floating_point(self) -> bool:
        return self.value.is_floating_point()  # type: ignore[no-any-return]

    def contiguous(self) -> Any:
        return self if self.is_new or self.is_contiguous() else self._call("contiguous")

    def _call(self, method: str, *args: Any, **keywords: Any) -> Any:
        trace, value = self.trace, getattr(self.value, method)(*real(args), **keywords)
        given = [*map(trace.code, args), *(f"{name}={trace.code(keyword)}" for name, keyword in keywords.items())]
        code = f"{self.name}.{method}({', '.join(given)})"
        if method in _FACTS or method in _VIEWS:
            result = trace.pure(code, value, is_early=method in _FACTS)
            if method == "view" and real(args) == (tuple(value.shape),):  # A view that only checks read is never made.
                result.shape = args[0]
            return result
        if method not in _ALLOCATIONS:
            return trace.wrap(trace.effect(code), value)
        new = trace.allocation(code, value)
        if method != "new_empty_strided":
            new.shape, new.is_new = tuple(args[0]), True  # type: ignore[attr-defined]
        return new


def real(value: Any) -> Any:
    """`value` as it is in this run."""
    return _map(lambda each: each.value, value)


def fixed(value: Any) -> Any:
    """`value` with plain integers, for which the program is then guarded."""
    return _map(int, value)


def _map(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Traced):
        return function(value)
    if isinstance(value, (tuple, list)) and not isinstance(value, torch.Size):
        return getattr(value, "_make", type(value))([_map(function, item) for item in value])
    return value


def trace_of(value: Any) -> Trace | None:
    if isinstance(value, Traced):
        return value.trace
    return next(filter(None, map(trace_of, value)), None) if isinstance(value, (tuple, list)) else None


def _call_in_program(trace: Trace, function: Callable[..., Any], args: tuple[Any, ...]) -> str:
    return f"{trace.constant(function)}({', '.join(map(trace.code, args))})"


def untraced(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which the program calls anew each time. Its result can only be returned."""
    trace, result = trace_of(args), function(*real(args))
    return result if trace is None else Traced(trace, trace.effect(_call_in_program(trace, function, args)), result)


def observed(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, which has no effect. The program calls it anew each time."""
    trace, result = trace_of(args), function(*real(args))
    return result if trace is None else trace.pure(_call_in_program(trace, function, args), result)
