import os
import signal

import torch

from shardwise.comm.job import world
from shardwise.comm.job.faults import CommunicationError
from shardwise.comm.job.store_exchange import StoreExchange
from tests.ranks import on_new_ranks


def error_after_one_round(dies):
    here = world.join(torch.device("cpu"))
    exchange = StoreExchange(here, "test", "a test")
    assert exchange.exchange(b"x" * here.rank) == [b"", b"x"]
    if here.rank == 1:
        return os.kill(os.getpid(), signal.SIGKILL) if dies else signal.pause()
    os.environ["SHARDWISE_TIMEOUT"] = "60" if dies else "1"
    try:
        exchange.exchange(b"")
    except CommunicationError as error:
        return str(error)


def test_a_dead_rank_is_named():
    assert on_new_ranks(error_after_one_round, 2, True, heard=[0]) == ["Rank 1 ended or failed during a test."]


def test_a_late_rank_is_named():
    (error,) = on_new_ranks(error_after_one_round, 2, False, heard=[0])
    assert error.startswith("A test waited") and error.endswith("for rank 1.")
