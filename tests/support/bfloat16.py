"""Teaches Triton's interpreter bfloat16. It holds those numbers as integers, and would multiply them as such."""

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle


def _wide(x):
    if x.dtype.scalar != tl.bfloat16:
        return x
    return TensorHandle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _rounded(data):
    bits = torch.tensor(np.asarray(data, np.float32)).bfloat16().view(torch.uint16)
    return TensorHandle(bits.numpy(), tl.bfloat16)


@pytest.fixture
def bfloat16_arithmetic(monkeypatch):
    allow_16_bits(monkeypatch)


def allow_16_bits(monkeypatch):
    """Routing keeps them from the interpreter."""
    if not torch.cuda.is_available():
        _teach_the_interpreter(monkeypatch)
        monkeypatch.setattr("fla_bundle.native.runtime.hardware.triton_unsupported", lambda *_: None)


def _teach_the_interpreter(monkeypatch):
    binary, cast, dot = InterpreterBuilder.binary_op, InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot

    def binary_op(self, a, b, op):
        result = binary(self, _wide(a), _wide(b), op)
        return _rounded(result.data) if a.dtype.scalar == tl.bfloat16 and result.data.dtype != bool else result

    def cast_impl(self, x, dtype):
        return _rounded(_wide(x).data) if dtype.scalar == tl.bfloat16 else cast(self, _wide(x), dtype)

    def create_dot(self, a, b, *others):
        return dot(self, _wide(a), _wide(b), *others)

    def get_bf16(self, value):
        return _rounded([value])

    for method in binary_op, cast_impl, create_dot, get_bf16:
        monkeypatch.setattr(InterpreterBuilder, method.__name__, method, raising=False)
