"""`F.l1_loss` leaves out its `weight` when it hands a call to a tensor subclass or a mode.

A wrapper would miss a program that has imported the function by name. So the function itself calls `_hand_over` in
place of `handle_torch_function`, and nothing else in it changes.
"""

import sys
from typing import Any

from torch.nn import functional as F
from torch.overrides import handle_torch_function

_NAME = "_shardwise_hand_over"


def keep_weight() -> None:
    vars(F)[_NAME], code = _hand_over, F.l1_loss.__code__
    names = [_NAME if name == "handle_torch_function" else name for name in code.co_names]
    F.l1_loss.__code__ = code.replace(co_names=tuple(names))


def _hand_over(*args: Any, **kwargs: Any) -> Any:
    if (weight := sys._getframe(1).f_locals.get("weight")) is not None:
        kwargs["weight"] = weight
    return handle_torch_function(*args, **kwargs)
