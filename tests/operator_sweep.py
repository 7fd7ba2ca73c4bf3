"""Seeded trials of every entry in PyTorch's operator database, on random layouts, against plain PyTorch."""

import functools
import itertools
import random
import traceback
import warnings
from typing import NamedTuple

import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from shardwise import DTensor, Partial, Replicate, Shard
from shardwise.tensor.core import gathering
from shardwise.tensor.dispatch import plan_cache
from tests import simulator
from tests.oracle import place, values_and_gradients, whole

SAMPLES = 8  # of each entry, from which a trial picks one
ADDRESS_STORAGE = ("as_strided", "resize_")
ASSUME_DENSE_ROWS = ("flash_attention_for_cpu",)  # on others, the plain kernel returns garbage
# Their results may have their dims in another order in memory than PyTorch's, as docs/random.md says.
OTHER_ORDER = ("nonzero", "argwhere", "stft", "linalg.solve", "nn.functional.conv")
# Integers and bfloat16 make ties, which these break in an order that PyTorch leaves open.
BREAK_TIES = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode", "masked.median")
# On CUDA these return their statistics in float32, as our rules do. The simulator has the CPU's kernels, which do not.
CPU_STATISTICS = ("native_batch_norm", "_batch_norm_with_update", "native_layer_norm")


class Report(NamedTuple):
    failures: list[str]
    gathers: dict[str, list[str]]  # for each entry that ran on shards, the operators that gathered them


@functools.cache
def entries():
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds, so only ranks import it

    return {op.full_name: op for op in op_db if not op.full_name.startswith(ADDRESS_STORAGE)}


def sweep(mesh, seed=0, names=None, trials=None):
    report = Report([], {})
    for name in entries() if names is None else names:
        op, rng = entries()[name], random.Random(f"{seed} {name}")
        gathering.warned.clear()
        plan_cache.forget()  # only a new plan warns
        for variant, dtype in trials or TRIALS:
            if dtype not in op.supported_dtypes("cpu") or not (samples := _samples(name, dtype, seed)):
                continue
            trial = Trial(op, rng.choice(samples), mesh, rng)
            try:
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    ran = variant(trial)
            except Exception:
                ran = False
                report.failures.append(f"{name}, {variant.__name__}, on {trial}:\n{traceback.format_exc(-2)}")
            if ran and variant is functional and dtype == torch.float32 and trial.tensors[0].ndim:
                report.gathers[name] = sorted({gathered.overloadpacket.__name__ for gathered in gathering.warned})
    return report


@functools.lru_cache(1)
def _samples(name, dtype, seed):
    op = entries()[name]
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    differentiable = op.supports_autograd and dtype == torch.float32
    usable, tiny = [], []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        samples = op.sample_inputs_func(op, "cpu", dtype, differentiable)  # `sample_inputs` inspects the stack, slowly
        for sample in itertools.islice(samples, 20 * SAMPLES):
            tensors = list(filter(torch.is_tensor, tree_leaves((sample.input, sample.args, sample.kwargs))))
            if name == "fmod" and dtype == torch.bfloat16:  # by `tiny`, a plain vector gives NaN where its rows do not
                sample.args[0].masked_fill_(sample.args[0] == torch.finfo(dtype).tiny, 0.75)
            if tensors and all(x.layout == torch.strided and x.numel() < 50_000 for x in tensors):
                (usable if tensors[0].numel() > 1 else tiny).append(sample)
            if len(usable) == SAMPLES:
                break
    return usable or tiny


class Trial:
    """One sample, with a layout for each tensor. The first is sharded; another may also be partial or plain."""

    is_autocast = False

    def __init__(self, op, sample, mesh, rng):
        self.op, self.sample, self.mesh, self.rng = op, sample, mesh, rng
        self.values, self.tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.tensors = [x for x in self.values if torch.is_tensor(x)]
        self.placements = [self.layout(x, sharded=not index) for index, x in enumerate(self.tensors)]
        self.placements[1:] = [None if rng.random() < 0.2 else p for p in self.placements[1:]]

    def layout(self, x, sharded=False):
        options = [*map(Shard, range(x.ndim))] * 2
        if not (sharded and options):
            options += [Replicate(), Partial()] if x.dtype == torch.float32 and x.isfinite().all() else [Replicate()]
        return [self.rng.choice(options) for _ in range(self.mesh.ndim)]

    def operands(self, gradients=False):
        """The tensors placed, and plain with the same values: a Partial's terms round."""
        copies = [
            x.detach().to(self.mesh.device, copy=True, memory_format=torch.contiguous_format) for x in self.tensors
        ]
        placed = [x if p is None else place(x, self.mesh, *p) for x, p in zip(copies, self.placements)]
        return [
            [x.requires_grad_(gradients and given.requires_grad) for x, given in zip(side, self.tensors)]
            for side in (placed, whole(placed))
        ]

    def call(self, function, tensors, **more):
        remaining = iter(tensors)
        args, kwargs = tree_unflatten([next(remaining) if torch.is_tensor(x) else x for x in self.values], self.tree)
        torch.default_generator.manual_seed(1)
        if self.mesh.device_type != "cpu":
            torch.get_device_module(self.mesh.device).manual_seed(1)
        with torch.autocast(self.mesh.device_type, torch.bfloat16, self.is_autocast):
            return function(*args, **kwargs, **more)

    def compare(self, got, want):
        got, want = tree_leaves(got), tree_leaves(want)
        assert len(got) == len(want)
        exact_input = self.tensors[0].dtype == torch.float32
        for index, (a, b) in enumerate(zip(got, want)):
            if not torch.is_tensor(b):
                assert a == b or (a != a and b != b)
                continue
            is_statistic = index and any(name in self.op.name for name in CPU_STATISTICS)
            if is_statistic and self.mesh.device_type == simulator.NAME:
                b = b.to(a.dtype)
            assert (a.shape, a.dtype) == (b.shape, b.dtype)
            is_index = index or self.op.name == "argsort"
            if "empty" in self.op.name or (self.op.name in BREAK_TIES and is_index and not exact_input):
                continue
            a, b = whole(a).cpu(), b.cpu()
            tolerance = 0.03 if self.is_autocast or torch.bfloat16 in (self.tensors[0].dtype, b.dtype) else 1e-3
            inexact = b.numel() and (b.is_floating_point() or b.is_complex())
            scale = b.detach().to(torch.cdouble).abs().nan_to_num(0, 0).max().item() + 0.1 if inexact else 0
            rtol = tolerance if inexact else 0
            torch.testing.assert_close(a, b.detach(), rtol=rtol, atol=rtol * scale, equal_nan=True)

    def __str__(self):
        shown = [f"{x.dtype}{list(x.shape)} as {p}" for x, p in zip(self.tensors, self.placements)]
        return str(self.call(lambda *args, **kwargs: (args, kwargs), shown))


def attempt(function):
    """Plain PyTorch's dense result, in a list; or None, if it has none to compare with."""
    try:
        result = function()
    except Exception:
        return None
    return [result] if all(x.layout == torch.strided for x in tree_leaves(result) if torch.is_tensor(x)) else None


def functional(trial):
    """Values, gradients, and the shapes that the wrappers show."""
    placed, plain = trial.operands(gradients=True)

    def run(*tensors):
        results = trial.call(trial.op, tensors)
        assert all(x.shape == x.full_tensor().shape for x in tree_leaves(results) if isinstance(x, DTensor))
        return results

    want = attempt(lambda: values_and_gradients(run, plain))
    if want:
        trial.compare(values_and_gradients(run, placed), want)
    return want


def under_jvp(trial):
    """The tangent of each input that has a gradient is its cosine."""
    placed, plain = trial.operands()
    varied = [index for index, x in enumerate(trial.tensors) if x.requires_grad]

    def run(tensors):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, x.cos()) if i in varied else x for i, x in enumerate(tensors)]
            pairs = map(forward_ad.unpack_dual, filter(torch.is_tensor, tree_leaves(trial.call(trial.op, duals))))
            return [(x, torch.zeros_like(x) if tangent is None else tangent) for x, tangent in pairs]

    if want := varied and trial.op.supports_forward_ad and attempt(lambda: run(plain)):
        trial.compare(run(placed), want)


def under_vmap(trial):
    """Two samples of the first input."""
    placed, plain = trial.operands()

    def run(first, *others):
        samples = torch.stack([first, first.flip(0) if first.ndim else first])
        return torch.vmap(lambda one: trial.call(trial.op, [one, *others]), randomness="same")(samples)

    if want := attempt(lambda: run(*plain)):
        trial.compare(run(*placed), want)


def under_grad(trial):
    """Of each of two samples of the first input, by every input that has a gradient."""
    placed, plain = trial.operands()
    varied = tuple(index for index, x in enumerate(trial.tensors) if x.requires_grad)

    def loss(*tensors):
        results = [x for x in tree_leaves(trial.call(trial.op, tensors)) if torch.is_tensor(x) and x.requires_grad]
        return sum(x.sin().real.sum() for x in results)

    def per_sample(first, *others):
        dims = (0, *[None] * len(others))
        return torch.vmap(torch.func.grad(loss, varied), dims, randomness="same")(torch.stack([first] * 2), *others)

    for run in (torch.func.grad(loss, varied), per_sample) if varied else ():
        if want := attempt(lambda: run(*plain)):  # noqa: B023
            trial.compare(run(*placed), want)


def under_autocast(trial):
    trial.is_autocast = True
    return functional(trial)


def transposed(trial):
    """Operands that are not contiguous. A result has its dims in PyTorch's order, as `view` and dropout need."""

    def turned(x):
        return x.mT.contiguous().mT if x.ndim > 1 and not trial.op.name.endswith(ASSUME_DENSE_ROWS) else x

    placed, plain = (list(map(turned, side)) for side in trial.operands())
    if want := attempt(lambda: trial.call(trial.op, plain)):
        got = trial.call(trial.op, placed)
        trial.compare(got, want)
        pairs = [(a, b) for a, b in zip(tree_leaves(got), tree_leaves(want)) if torch.is_tensor(b)]
        assert all(a.is_contiguous() for a, b in pairs if b.is_contiguous()), "the result is not contiguous"
        if not trial.op.name.startswith(OTHER_ORDER):
            assert all(order_of(a) == order_of(b) for a, b in pairs if b.numel()), "the result has another order"


def order_of(x):
    return sorted((dim for dim in range(x.ndim) if x.shape[dim] > 1), key=lambda dim: -x.stride(dim))


def in_place(trial):
    """The target keeps its identity and its layout."""
    if trial.op.inplace_variant is None or not torch.is_tensor(trial.sample.input):
        return
    trial.placements[0] = trial.layout(trial.tensors[0])
    placed, plain = trial.operands()
    before = placed[0].shape, placed[0].placements
    if attempt(lambda: trial.call(trial.op.inplace_variant, plain)):
        assert trial.call(trial.op.inplace_variant, placed) is placed[0]
        trial.compare(placed, plain)
        is_view = trial.op.name in ("t", "transpose", "squeeze", "unsqueeze")
        assert is_view or (placed[0].shape, placed[0].placements) == before


def into_out(trial):
    placed, plain = trial.operands()
    want = trial.op.supports_out and attempt(lambda: trial.call(trial.op, plain))
    if not want or not all(map(torch.is_tensor, tree_leaves(want))):
        return
    blanks = [torch.zeros(x.shape, dtype=x.dtype) for x in tree_leaves(want)]
    outs = [place(x, trial.mesh, *trial.layout(x)) for x in blanks]
    layouts = [x.placements for x in outs]
    pack = (lambda xs: xs[0]) if torch.is_tensor(want[0]) else tuple
    if attempt(lambda: trial.call(trial.op, trial.operands()[1], out=pack(blanks))):
        trial.call(trial.op, placed, out=pack(outs))
        trial.compare(outs, blanks)
        assert [x.placements for x in outs] == layouts


TRIALS = [
    (functional, torch.float32),
    (functional, torch.float32),
    (transposed, torch.float32),
    (in_place, torch.float32),
    (into_out, torch.float32),
    (functional, torch.int64),
    (functional, torch.bfloat16),
]
