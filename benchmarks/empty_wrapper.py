"""A tensor subclass that unwraps, calls and wraps, and knows no layouts: about the least that one costs in Python."""

from operator import attrgetter

import torch


class EmptyWrapper(torch.Tensor):
    shape, dtype, device = (property(attrgetter(f"local.{name}")) for name in ("shape", "dtype", "device"))

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = func(*map(unwrap, args), **(kwargs or {}))
        return wrap(result) if type(result) is torch.Tensor else result

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        raise NotImplementedError(f"{op} bypassed __torch_function__.")


def wrap(local):
    wrapper = torch.Tensor._make_wrapper_subclass(EmptyWrapper, local.shape)
    wrapper.local = local
    return wrapper


def unwrap(value):
    kind = type(value)
    if kind is EmptyWrapper:
        return value.local
    return kind(map(unwrap, value)) if kind is list or kind is tuple else value
