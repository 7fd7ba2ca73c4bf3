"""The errors of communication. After any of them, this rank's collectives raise at once."""

from collections.abc import Iterable

from shardwise.base.errors import ShardwiseRuntimeError


class CommunicationError(ShardwiseRuntimeError):
    """A collective cannot complete."""


class PeerError(CommunicationError):
    """Another rank has ended or failed. Launchers report that rank's error, not this one."""

    is_consequence = True


class DisagreementError(CommunicationError):
    """Ranks make different collectives, or the same ones in different orders."""


class CollectiveTimeoutError(CommunicationError, TimeoutError):
    """Some rank did not arrive in time."""


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2" or "ranks 0, 1, 3"."""
    listed = [str(rank) for rank in ranks]
    shown = listed if len(listed) <= 16 else [*listed[:15], f"... {listed[-1]} ({len(listed)} in all)"]
    return f"rank{'s' * (len(listed) != 1)} {', '.join(shown)}"
