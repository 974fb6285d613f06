"""Which route takes a call. Every function here is pure, so routing is tested without the hardware."""

from ..hardware import Hardware
from ..routing import choose
from .call import Call


def choose_route(backend: str, call: Call, hardware: Hardware) -> str:
    return choose("mla_decode_fwd", backend, {"torch": lambda _: None}, call)
