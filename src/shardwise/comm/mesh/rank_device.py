"""Which device a mesh is on. This is the only code that reads or sets the current device."""

import torch
import torch.distributed as dist

from shardwise.comm.job import environment, world

_meant: dict[str, torch.device] = world.cache()  # by a bare type such as "cuda"
_used: dict[torch.device, None] = world.cache()  # by meshes, the first first


def resolve(device: torch.device) -> torch.device:
    """`device` with its index. A bare type is settled once, so later meshes ignore a change of the current device."""
    rank = world.join(device).rank
    if device.type in ("cpu", "meta"):
        return device
    if device.index is None:
        if device.type not in _meant:
            _meant[device.type] = _settle(device.type, rank)
        device = _meant[device.type]
    _used[device] = None
    return device


def resolve_saved(saved: torch.device) -> torch.device:
    """The device for what was pickled on `saved`, perhaps by another rank or job: one that meshes use, if any is."""
    world.join(saved)
    return saved if saved in _used else _first_used(saved.type) or resolve(torch.device(saved.type))


def uses_accelerator() -> bool:
    return bool(_used)


def _first_used(kind: str) -> torch.device | None:
    return next((device for device in _used if device.type == kind), None)


def _settle(kind: str, rank: int) -> torch.device:
    """The device that the user chose, or else that of `LOCAL_RANK`. It is the current one afterwards."""
    module = getattr(torch, kind, None)
    if not hasattr(module, "set_device"):  # such as "mps", of which there is one
        return torch.device(kind, 0)
    assert module is not None and dist.group.WORLD is not None
    bound = dist.group.WORLD.bound_device_id  # from `init_process_group(device_id=...)`
    named = _first_used(kind) or (bound if bound is not None and bound.type == kind else None)
    # As for PyTorch's mesh, an initialized runtime is the sign of a `set_device`. But work on a named device
    # initializes it too, and leaves the current device at 0.
    is_initialized = getattr(module, "is_initialized", lambda: False)()
    if is_initialized and (named is None or module.current_device() != 0):
        return torch.device(kind, module.current_device())
    # The remainder serves launchers that show each rank only its own device.
    device = named or torch.device(kind, environment.local_rank(rank) % module.device_count())
    if dist.get_backend() != "fake":  # whose devices need not exist
        module.set_device(device.index)
    return device
