"""Fourier transforms. The transformed dims are whole, and the others pass through."""

import re
from functools import partial

from shardwise.rules.form import Call, Rule
from shardwise.rules.registry import rule
from shardwise.rules.tools.shapes import probed_order

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


@rule(*(f"fft_{kind}{dims}" for kind in _KINDS for dims in ("", "2", "n")))
@rule("fft_fftshift", "fft_ifftshift", "_fft_c2c", "_fft_c2r", "_fft_r2c")
def transform(call: Call) -> Rule:
    x, dims, lengths = call.self, call.dim, call.arguments.get("s")
    if dims is None:
        dims = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    dims = [dims] if isinstance(dims, int) else list(dims)
    return Rule({x: x.labels(dims)}, [x.labels(dims)], order=_order_of(call, dims))


def _order_of(call: Call, dims: list[int]) -> list[int] | None:
    """The CPU's, which depends on the lengths only in whether they pad the operand."""
    x, options = call.self, {name: value for name, value in call.arguments.items() if name != "self"}
    if x.device.type != "cpu" or "last_dim_size" in options:
        return None
    halved = dims[-1:] if re.search("_(ir|h)fft", call.op.name()) else []  # these read only half of a spectrum

    def tiny(dim: int, length: int) -> int:
        return 4 if (length // 2 + 1 if dim in halved else length) > x.shape[dim] else 2

    if options.get("n"):
        options["n"] = tiny(dims[0], call.n)
    if options.get("s"):
        options["s"] = list(map(tiny, dims, call.s))
    return probed_order([x], partial(call.op, **options))


@rule("stft")
def short_time(call: Call) -> Rule:
    batch = ["batch"] * (call.self.ndim == 2)
    return Rule({call.self: batch}, [batch], order=[0, 2, 1] if batch and call.return_complex else None)


@rule("istft")
def inverse_short_time(call: Call) -> Rule:
    batch = ["batch"] * (call.self.ndim == 3)
    return Rule({call.self: batch}, [batch])
