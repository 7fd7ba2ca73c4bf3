"""What every transport offers."""

import abc
import threading
from collections.abc import Sequence

from torch import Tensor

from shardwise.comm.signature import Signature


class Transport(abc.ABC):
    """Collectives among two or more ranks. Lists are in the order of `ranks`, which is ascending.

    The meaning of each method is that of `Group`'s. The group has validated the arguments, holds `lock`, and has
    set `signature` and `balance` to describe the call.
    """

    name: str
    checks_signatures = False  # whether it compares the ranks' signatures by itself

    def __init__(self, ranks: tuple[int, ...], rank: int) -> None:
        self.ranks = ranks
        self.index = ranks.index(rank)
        self.size = len(ranks)
        self.lock = threading.Lock()
        self.calls = 0
        self.signature: Signature = ()
        self.balance = 0

    @abc.abstractmethod
    def all_reduce(self, tensor: Tensor, op: str) -> Tensor: ...

    @abc.abstractmethod
    def all_gather(self, mine: Tensor, outs: Sequence[Tensor]) -> None: ...

    @abc.abstractmethod
    def reduce_scatter(self, pieces: Sequence[Tensor], op: str) -> Tensor: ...

    @abc.abstractmethod
    def all_to_all(self, sends: Sequence[Tensor], receives: Sequence[Tensor]) -> None: ...

    @abc.abstractmethod
    def broadcast(self, tensor: Tensor, source: int) -> None: ...

    @abc.abstractmethod
    def exchange(self, data: bytes) -> list[bytes]: ...
