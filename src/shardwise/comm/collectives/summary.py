"""Reading plain tensors on an accelerator, without making the host wait.

The device copies a *summary* of a tensor to pinned memory, and the ledger's thread reads that once it is there. It
gives a digest of all bits, and for floats also sketches, in case the bits differ by rounding.
"""

from __future__ import annotations

import copy
import enum
import threading
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from shardwise.base import devices, memory
from shardwise.base.dispatch_state import without_modes
from shardwise.comm.collectives import captures, rounding
from shardwise.comm.collectives.parcel import Delivery, Parcel, Place
from shardwise.comm.collectives.rounding import TOLERANCES, Sketch, Value
from shardwise.comm.collectives.signature import PLAIN
from shardwise.comm.job import world

_COPIED_BYTES = 2**20  # of a tensor that no kernel rounds
_COPIED_FLOATS = 2**13
_SUMS = 4  # of each stretch of a larger one. A single sum may by chance hide a difference.
_UNREAD = 1024  # summaries, from which on the program reads them itself: a ledger may never ask for them
_NOTHING = Delivery({}, [])

_arriving: deque[Summary] = deque()
_reading = threading.Lock()
_weights: dict[tuple[Any, ...], Tensor] = world.cache()
_has_bfloat16 = False  # whether the program has been seen to compute in it. Then any float may come from one.


class _Use(enum.Flag):
    DIGEST = enum.auto()
    BITS = enum.auto()
    SKETCH = enum.auto()
    SMALL_FLOATS = BITS | SKETCH


class _Piece(NamedTuple):
    use: _Use
    place: Place
    tolerance: float = 0.0


class Summary:
    """Of some plain tensors. Unless it `is_exact`, their floats may differ by rounding."""

    value: Value | None = None  # once it has arrived
    capture: captures.Capture | None = None  # Then it never arrives, and each replay makes a summary like it.

    def __init__(self, tensors: Sequence[Tensor], *, is_exact: bool = False, others: Sequence[Summary] = ()) -> None:
        """It stands for the `others` too."""
        self.kinds: tuple[tuple[torch.dtype, torch.Size], ...] = tuple([(x.dtype, x.shape) for x in tensors])
        self.kinds = self.kinds or tuple([kind for x in others[:4] for kind in x.kinds[:1]])
        self._others, self._pieces, self._delivery = others, list[_Piece](), _NOTHING
        without_modes(self._start, tensors, is_exact)

    def _start(self, tensors: Sequence[Tensor], is_exact: bool) -> None:
        if captures.under_way:
            found = [captures.current(x.device) for x in tensors] + [other.capture for other in self._others]
            self.capture = next(filter(None, found), None)
        parcel = self.capture.parcel if self.capture else Parcel()
        for tensor in tensors:
            if tensor.layout is torch.strided and tensor.numel() and not (tensor.is_meta or tensor.is_nested):
                x = torch.view_as_real(tensor.detach().resolve_conj()) if tensor.is_complex() else tensor.detach()
                tolerance = _tolerance_of(x, tensor.numel() == 1 and not tensor.requires_grad)
                for use, piece in _floats_of(x) if tolerance and not is_exact else _bytes_of(x):
                    # A graph's parcel is packed at its end, and by then the tensor may have been overwritten.
                    self._pieces.append(_Piece(use, parcel.add(piece.clone() if self.capture else piece), tolerance))
        if not self.capture:
            parcel.pack()
            self._await(parcel.send())

    def replayed(self, delivery: Delivery, made: dict[Summary, Summary]) -> Summary:
        """Of the values in a replay, which has filled `delivery`. `made` holds that replay's summaries so far."""
        if self.capture and self not in made:
            made[self] = twin = copy.copy(self)
            twin.capture, twin._others = None, [other.replayed(delivery, made) for other in self._others]
            twin._await(delivery)
        return made.get(self, self)

    def _await(self, delivery: Delivery) -> None:
        self._delivery = delivery
        _arriving.append(self)
        if len(_arriving) > _UNREAD and not captures.under_way:  # in which no event may be asked
            without_modes(read_arrivals, False)

    def describe(self, role: str, place: str) -> str:
        kinds = ", ".join(f"{dtype} {list(shape)}" for dtype, shape in self.kinds[:4])
        return f"{PLAIN} {role} ({kinds}) with the hash {hash(self.value and self.value[:2]) % 16**6:06x}, at {place}"

    def _read(self) -> list[tuple[_Piece, Tensor]]:
        return [(piece, self._delivery.read(piece.place)) for piece in self._pieces]

    def _conclude(self, pieces: list[tuple[_Piece, Tensor]], sketches: list[Sketch]) -> None:
        others = [other.value for other in self._others if other.value]
        exact = [memory.digest(x) for piece, x in pieces if piece.use is _Use.DIGEST]
        bits = [memory.digest(x) for piece, x in pieces if _Use.BITS in piece.use]
        self.value = Value(
            xxh3_64_intdigest(repr((self.kinds, exact, sorted([other.digest for other in others]))).encode()),
            xxh3_64_intdigest(repr((bits, [other.bits for other in others])).encode()),
            rounding.shortened(sketches + [sketch for other in others for sketch in other.sketches]),
        )
        self._others, self._pieces, self._delivery = (), [], _NOTHING


def read_arrivals(may_wait: bool) -> None:
    """Floats of one length and dtype are sketched together, since this thread holds up the program's."""
    with _reading:
        arrived: list[tuple[Summary, list[tuple[_Piece, Tensor]]]] = []
        while _arriving and _arriving[0]._delivery.has_arrived(may_wait):
            arrived.append((_arriving[0], _arriving.popleft()._read()))
        alike: dict[tuple[int, torch.dtype], list[Tensor]] = defaultdict(list)
        for x in [x for _, pieces in arrived for piece, x in pieces if _Use.SKETCH in piece.use]:
            alike[x.numel(), x.dtype].append(x)
        found = {kind: iter(_sketch_all(same)) for kind, same in alike.items()}
        for summary, pieces in arrived:
            own = [(piece, *next(found[x.numel(), x.dtype])) for piece, x in pieces if _Use.SKETCH in piece.use]
            least = TOLERANCES[torch.bfloat16] if any(is_upcast for *_, is_upcast in own) else 0.0
            summary._conclude(pieces, [Sketch(max(piece.tolerance, least), blocks) for piece, blocks, _ in own])


def _sketch_all(pieces: list[Tensor]) -> list[tuple[Any, bool]]:
    """The blocks of each, and whether its elements look like the `float()` of bfloat16."""
    found: list[tuple[Any, bool]] = []
    for start in range(0, len(pieces), 64):
        rows = torch.stack(pieces[start : start + 64])
        found += zip(rounding.blocks_of(rows), (rows.bfloat16() == rows).all(1).tolist())
    return found


def _tolerance_of(tensor: Tensor, is_setting: bool) -> float:
    """0 for a dtype that is compared exactly. A setting, such as a learning rate, is no result of a model's layers."""
    global _has_bfloat16
    if not _has_bfloat16:
        kind = tensor.device.type
        is_cast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) is torch.bfloat16
        _has_bfloat16 = is_cast or tensor.dtype is torch.bfloat16
    if tensor.dtype not in TOLERANCES:
        return 0.0
    return TOLERANCES[torch.bfloat16 if _has_bfloat16 and not is_setting else tensor.dtype]


def _bytes_of(tensor: Tensor) -> list[tuple[_Use, Tensor]]:
    """All of a small tensor, as token ids are."""
    flat = _flat_bytes(tensor)
    return [(_Use.DIGEST, piece) for piece in (_checksums(flat) if len(flat) > _COPIED_BYTES else [flat])]


def _floats_of(tensor: Tensor) -> list[tuple[_Use, Tensor]]:
    """All of a small tensor. Else weighted sums of its stretches, and a sample: an infinity would spoil a sum."""
    if tensor.numel() > _COPIED_FLOATS and 0 in tensor.stride():
        tensor = tensor[tuple([slice(None) if stride else slice(1) for stride in tensor.stride()])]
    if tensor.numel() <= _COPIED_FLOATS:
        return [(_Use.SMALL_FLOATS, tensor)]
    flat, width = tensor.reshape(-1), 1 << (tensor.numel().bit_length() // 2)
    even = len(flat) // width * width
    with torch.autocast(flat.device.type, enabled=False):
        sums = flat[:even].view(-1, width) @ _weights_for(flat, width)
    sketched = [sums, flat[:: width + 1], *([flat[-width:]] if even < len(flat) else [])]
    return [(_Use.SKETCH, x) for x in sketched] + [(_Use.BITS, x) for x in _checksums(_flat_bytes(flat))]


def _flat_bytes(tensor: Tensor) -> Tensor:
    flat = tensor.resolve_neg().contiguous().as_strided((tensor.numel(),), (1,))  # a dim of size 1 has any stride
    return flat.view(torch.uint8)


def _checksums(flat: Tensor) -> list[Tensor]:
    """Takes the bytes for a matrix of integers, and sums its rows and its columns, which every kernel does alike.

    Two elements that swap places differ in one of those. The width is odd, so that no tensor's own rows line up.
    """
    flat = flat.clone() if flat.storage_offset() % 8 else flat
    width = 1 << (len(flat) // 8).bit_length() // 2 | 1
    even = len(flat) - len(flat) % (8 * width)
    words = flat[:even].view(torch.int64).view(-1, width)
    return [words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), flat[even:]]


def _weights_for(tensor: Tensor, width: int) -> Tensor:
    """Small enough that no sum overflows, except in float16, whose small numbers would then vanish."""
    key = devices.current_stream(tensor.device), tensor.device, tensor.dtype, width
    weights = _weights.get(key)
    if weights is None:
        scale = width ** (-0.5 if tensor.dtype is torch.float16 else -1)
        waves = torch.arange(width * _SUMS, device=tensor.device, dtype=torch.float32).square().sin()
        weights = (waves.view(width, _SUMS) * scale).to(tensor.dtype)
        if not captures.current(tensor.device):  # which has only recorded those kernels
            _weights[key] = weights
    return weights
