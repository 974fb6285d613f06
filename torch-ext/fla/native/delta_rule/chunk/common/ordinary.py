"""Which tokens the quick preparations can take when the caller has normalised q and k, or has not.

Those work in float16, whose range holds a chunk's matrices if its keys have about length 1 and no token expands the
state. They treat every other token as if it were zero, and count each record's *irregular* tokens: those from the first
such one to the chunk's end. The float32 preparation then comes by, and writes the entries of those tokens alone. So any
lengths are right, and a later token still changes no earlier output's bits.
"""

import triton
import triton.language as tl

from .places import CHUNK


@triton.jit
def has_length_1(squares):
    return (squares >= 0.5) & (squares <= 1.02)


@triton.jit
def is_strength(beta):
    return (beta >= 0) & (beta <= 2)


@triton.jit
def is_ordinary(k_squares, q_squares, beta):
    key = has_length_1(k_squares) | (k_squares == 0)
    query = ((q_squares >= 2.0**-16) | (q_squares == 0)) & (q_squares <= 16)
    return key & query & is_strength(beta) & (beta * k_squares <= 2.01)


@triton.jit
def count_irregular(Irregular, record, ordinary, o_token):
    tl.store(Irregular + record, tl.max(tl.where(ordinary, 0, CHUNK - o_token)))


@triton.jit
def end_of_turns(Irregular, records):
    """Programs take turns at the records. This is `records`, or 0 if none of this program's has an irregular token."""
    found = tl.zeros((128,), tl.int32)
    for first in range(tl.program_id(0), records, 128 * tl.num_programs(0)):
        record = first + tl.arange(0, 128) * tl.num_programs(0)
        found |= tl.load(Irregular + record, record < records, 0)
    return tl.where(tl.max(found) > 0, records, 0)
