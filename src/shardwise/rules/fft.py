"""Fourier transforms. The transformed dims are whole, and the others pass through."""

from shardwise.rules.form import Call, Rule
from shardwise.rules.registry import rule

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")


@rule(*(f"fft_{kind}{dims}" for kind in _KINDS for dims in ("", "2", "n")))
@rule("fft_fftshift", "fft_ifftshift", "_fft_c2c", "_fft_c2r", "_fft_r2c")
def transform(call: Call) -> Rule:
    x, dims, lengths = call.self, call.dim, call.arguments.get("s")
    if dims is None:
        dims = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    labels = x.labels([dims] if isinstance(dims, int) else dims)
    return Rule({x: labels}, [labels])


@rule("stft")
def short_time(call: Call) -> Rule:
    batch = ["batch"] * (call.self.ndim == 2)
    return Rule({call.self: batch}, [batch])


@rule("istft")
def inverse_short_time(call: Call) -> Rule:
    batch = ["batch"] * (call.self.ndim == 3)
    return Rule({call.self: batch}, [batch])
