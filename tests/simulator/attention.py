"""A GPU's two fused attention kernels, for callers that ask `torch.backends.cuda` whether they apply.

In both, causal means that the last query stands at the last key. `scaled_dot_product_attention` itself is unfused here.
"""

import functools

import torch
from torch.backends import cuda

from tests.simulator import counters, kernels, memory
from tests.simulator.memory import NAME, on_host


def _takes(query, key, value, grouped):
    operands = query, key, value
    if any(x.ndim != 4 or x.stride(-1) != 1 or not x.numel() or x.dtype != query.dtype for x in operands):
        return False
    heads_fit = key.shape[1] == value.shape[1] and (grouped or query.shape[1] == key.shape[1])
    return heads_fit and len(query) == len(key) == len(value)


def _flash_takes(query, key, value, grouped):
    is_half = query.dtype in (torch.float16, torch.bfloat16)
    return _takes(query, key, value, grouped) and is_half and query.shape[-1] == value.shape[-1] <= 256


def _efficient_takes(query, key, value, grouped):
    is_aligned = all(x.shape[-1] * x.itemsize % 16 == 0 for x in (query, value))
    return _takes(query, key, value, False) and is_aligned and query.dtype != torch.float64


def _can_use(original, takes, is_enabled, params, debug=False):
    if params.query.device.type != NAME:
        return original(params, debug)
    is_plain = params.attn_mask is None and not params.is_causal
    return is_enabled() and is_plain and takes(params.query, params.key, params.value, params.enable_gqa)


def _attention(query, key, value, dropout_p, scale, seed):
    (heads, rows, width), columns = query.shape[1:], key.shape[2]
    key, value = (x.float().repeat_interleave(heads // x.shape[1], 1) for x in (key, value))
    scores = query.float() @ key.mT * (width**-0.5 if scale is None else scale)
    weights = scores.masked_fill(torch.ones(rows, columns).triu(columns - rows + 1).bool(), -torch.inf).softmax(-1)
    kept = torch.rand(weights.shape, generator=torch.Generator().manual_seed(seed)) >= dropout_p
    return (weights * kept / (1 - dropout_p) @ value).to(query.dtype)


def _launch(name, reads, results):
    made = [torch.empty(x.shape, dtype=x.dtype, device=NAME) for x in results]
    for target, x in zip(made, results):
        on_host(target).copy_(x)
    memory.launch(name, reads, made)
    counters.note("kernels", name)
    return made


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, name, dropout_p, scale, *operands):
        seed = torch.randint(2**31, (), generator=kernels.generator).item() if dropout_p else 0
        ctx.name, ctx.options = name, (dropout_p, scale, seed)
        ctx.save_for_backward(*operands)
        return _launch(name, operands, [_attention(*map(on_host, operands), *ctx.options)])[0]

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, gradient):
        saved = ctx.saved_tensors
        operands = [on_host(x).clone().requires_grad_() for x in saved]
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
            gradients = torch.autograd.grad(_attention(*operands, *ctx.options), operands, on_host(gradient))
        return None, None, None, *_launch(f"{ctx.name}_backward", [gradient, *saved], gradients)


def _flash(query, key, value, dropout_p=0.0, is_causal=False, *, scale=None):
    assert is_causal and _flash_takes(query, key, value, True) and query.shape[-1] % 8 == 0
    output, unused = _Kernel.apply("flash_attention", dropout_p, scale, query, key, value), torch.empty(0)
    return output, unused, unused, unused, 0, 0, unused, unused, unused


def _efficient(query, key, value, *arguments, scale=None):
    operands = [x.transpose(1, 2) for x in (query, key, value)]
    dropout_p, mask_type, *logsumexp = arguments[5:]
    assert all(x is None for x in arguments[:5]) and mask_type == 2 and _efficient_takes(*operands, False)
    output, unused = _Kernel.apply("efficient_attention", dropout_p, scale, *operands), torch.empty(0)
    assert any(logsumexp) or not output.requires_grad
    return output.transpose(1, 2), unused, unused, unused, 0, 0


def install():
    for name, takes, is_enabled in (
        ("can_use_flash_attention", _flash_takes, cuda.flash_sdp_enabled),
        ("can_use_efficient_attention", _efficient_takes, cuda.mem_efficient_sdp_enabled),
    ):
        setattr(cuda, name, functools.partial(_can_use, getattr(cuda, name), takes, is_enabled))
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", _flash, "AutogradPrivateUse1")
    library.impl("_efficient_attention_forward", _efficient, "AutogradPrivateUse1")
    return library
