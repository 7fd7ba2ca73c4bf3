"""Every private torch name that we use, loaded on first use.

    from shardwise.base import torch_private
    torch_private.make_wrapper_subclass(...)

A name that a newer torch has moved raises an error that says so.
"""

import pkgutil
from typing import Any

from shardwise.base.errors import ShardwiseRuntimeError

_PATHS = {
    # Dispatch
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    # Process groups
    "default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "new_process_group": "torch.distributed.distributed_c10d:_new_process_group_helper",
    "process_group_registry": "torch.distributed.distributed_c10d:_world",
    "rendezvous_handlers": "torch.distributed.rendezvous:_rendezvous_handlers",
    "backend_of_group": "torch.distributed:ProcessGroup._get_backend",
    "timeout_of_options": "torch._C._distributed_c10d:Backend.Options._timeout.fget",
}


def __getattr__(name: str) -> Any:
    if name not in _PATHS:
        raise AttributeError(name)
    try:
        globals()[name] = found = pkgutil.resolve_name(_PATHS[name])
    except (ImportError, AttributeError) as error:
        import torch

        raise ShardwiseRuntimeError(
            f"Shardwise needs {_PATHS[name].replace(':', '.')}, which torch {torch.__version__} does not have. "
            "Install a torch that this release of Shardwise supports, or a newer Shardwise."
        ) from error
    return found
