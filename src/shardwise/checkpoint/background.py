"""The thread that writes a checkpoint while training goes on. There is at most one."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from shardwise.checkpoint.coordinator import BackgroundCoordinator, Coordinator
from shardwise.checkpoint.format.folder import Draft

_writer: threading.Thread | None = None


def start_background_save(write: Callable[[Coordinator], None], draft: Draft) -> Future[None]:
    global _writer
    future: Future[None] = Future()
    future.set_running_or_notify_cancel()
    coordinator = BackgroundCoordinator(draft.token)

    def run() -> None:
        try:
            try:
                write(coordinator)
            finally:
                coordinator.close()
        except BaseException as error:
            logging.getLogger("shardwise").error("The background save to %s failed: %s", draft.target, error)
            future.set_exception(error)
        else:
            future.set_result(None)

    _writer = threading.Thread(target=run, name="shardwise-save")  # no daemon: an exit waits for it
    _writer.start()
    return future


def wait_for_background_save() -> None:
    """Saves and loads keep their program order, and at most one copy of the state waits in memory."""
    if _writer is not None and _writer is not threading.current_thread():
        _writer.join()
