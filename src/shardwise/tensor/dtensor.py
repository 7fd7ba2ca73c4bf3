"""The distributed tensor: a wrapper with the global shape, around a plain local tensor that carries the graph."""

from __future__ import annotations

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from shardwise.base import formats, torch_private
from shardwise.base.errors import ShardwiseTypeError
from shardwise.base.lowering import phase
from shardwise.base.scope import Scope, scoped
from shardwise.comm.mesh.device_mesh import DeviceMesh
from shardwise.layout.layout import Layout
from shardwise.layout.placements import Placement
from shardwise.tensor.core import history, leaf_hooks
from shardwise.tensor.core.spec import Spec

if TYPE_CHECKING:
    from shardwise.tensor.core.aliasing import Cell, GradientHistory, Mirror

F = TypeVar("F", bound=Callable[..., Any])

# Not `__getitem__`: defining it makes a class a sequence, and `torch.tensor([loss, ...])` would look inside.
_HOT_METHODS = """
    relu __add__ __sub__ __mul__ __truediv__ __neg__ __matmul__ add_ mul_ pow sum mean to float
    view reshape transpose permute unsqueeze expand
"""

_make_wrapper = torch_private.make_wrapper_subclass
_forbid_data_pointer = torch_private.forbid_data_pointer
_STRIDED = torch.strided


def _is_compiling() -> bool:
    """In torch 2.11, `is_compiling` is false in the code that Dynamo calls."""
    return torch.compiler.is_compiling() or torch_private.current_compilation() is not None


def _of_spec(name: str) -> Any:
    return property(attrgetter(f"_spec.{name}"))


def _of_graph(name: str) -> Any:
    return property(lambda self: getattr(reading.bridged(self), name))


def _of_local(name: str) -> Any:
    return property(attrgetter(f"_local.{name}"), lambda self, value: setattr(self._local, name, value))


def _of_whole(name: str) -> Any:
    @scoped(lambda *_, **__: Scope(method=name.strip("_")))
    def method(self: DTensor, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return getattr(reading.whole(self).detach(), name)(*args, **kwargs)

    method.__doc__ = f"`Tensor.{name}` of the global value. Communicates unless the tensor is replicated."
    return method


def _through_copy(name: str) -> Any:
    """For the methods that write through a tensor's data pointer, unseen by dispatch."""

    def method(self: DTensor, *args: Any) -> DTensor:
        plain = [reading.whole(x).clone() if isinstance(x, DTensor) else x for x in (self, *args)]
        self.copy_(getattr(Tensor, name)(*plain))
        return self

    return method


def _direct(function: Any) -> Any:
    """A method that calls dispatch itself, since PyTorch takes a microsecond to find `__torch_function__`."""

    @functools.wraps(function)
    def method(*args: Any, **kwargs: Any) -> Any:
        return DTensor.__torch_function__(function, (), args, kwargs)

    return method


class _Arrival:
    """The class's `_local`, for data from elsewhere: `redistribute(async_op=True)`, a table, or `core/ties.py`.

    The instance's `_fetch` gives the local tensor, and whether that is final. An instance's own `_local` hides this
    one, so tensors that have their data pay nothing for it.
    """

    def __get__(self, tensor: DTensor | None, owner: type) -> Any:
        if tensor is None:
            return self
        own = vars(tensor)
        if "_fetch" not in own:
            raise AttributeError("_local")
        local, is_final = own["_fetch"]()
        if is_final:
            own["_local"] = local
            own.pop("_fetch", None)
        return local


class GradKeeper(Protocol):
    """Answers for the `.grad` of a tensor whose gradient is not all in its local tensor's. FSDP has such tensors."""

    def get(self) -> Tensor | None: ...

    def set(self, value: Tensor | None) -> None: ...

    def before_requires_grad(self, local: Tensor, value: bool) -> None: ...


class Original(Protocol):
    """The caller's tensor, of which a module has got a moved copy: see `parallel/write_back.py`.

    With a true attribute `is_lasting`, a hook may hold the copy and ask for its gradient after the call.
    """

    def meant_by(self, copy: DTensor) -> Tensor | None: ...

    def before_requires_grad(self, copy: DTensor, value: bool) -> None: ...


class Traced(Exception):
    """Something asked for the values of a DTensor that `torch.compile` is tracing with."""


@formats.ordinary
class DTensor(Tensor):
    """A tensor laid out over a mesh of ranks. Operators on it give the single-device result.

    Make one with `distribute_tensor`, `DTensor.from_local`, or a factory such as `shardwise.zeros`.
    """

    # Outside `tensor/`, reach these through `tensor/inner.py`.
    _local: Tensor = _Arrival()  # type: ignore[assignment]
    _fetch: Callable[[], tuple[Tensor, bool]] | None = None
    _spec: Spec
    _cell: Cell | None = None
    _mirror: Mirror | None = None
    _memo: dict[Any, Any] | None = None
    _offset: int | None = None  # see `aliasing.offset_of`
    _grad_wrapper: DTensor | None = None
    _grad_of: graph.Owner | None = None  # set on the wrapper of a `.grad`
    _grad_keeper: GradKeeper | None = None
    _original: Original | None = None
    _history: int = 0  # see core/history.py
    _cuts: int = 0  # likewise
    _grad_history: GradientHistory | None = None
    _table: Callable[[DTensor, bool], Any] | None = None  # see `inner.set_table`

    # The methods whose code needs the folders above this file. Each is filled in with `implements`.
    __torch_function__: ClassVar[Any]  # dispatch/call.py
    __torch_dispatch__: Any
    _from_local: ClassVar[Any]  # api/local.py
    _to_local: ClassVar[Any]
    _full_tensor: ClassVar[Any]
    _redistribute: ClassVar[Any]  # api/redistribute.py
    __reduce_ex__: ClassVar[Any]  # pickling.py
    __copy__: ClassVar[Any]
    __tensor_flatten__: ClassVar[Any]  # compile/traced.py
    __tensor_unflatten__: ClassVar[Any]
    _shard: ClassVar[Any]
    __create_write_items__: ClassVar[Any]  # integrations/pytorch/dcp.py
    __create_chunk_list__: ClassVar[Any]
    __get_tensor_shard__: ClassVar[Any]

    vars().update({name: _direct(getattr(Tensor, name)) for name in _HOT_METHODS.split()})

    def __new__(cls, *args: Any, **kwargs: Any) -> DTensor:
        raise ShardwiseTypeError(
            "Make a DTensor with DTensor.from_local(local, mesh, placements) or distribute_tensor."
        )

    # Layout

    device_mesh: DeviceMesh = _of_spec("mesh")
    placements: tuple[Placement, ...] = _of_spec("placements")
    _layout: Layout = _of_spec("layout")

    @staticmethod
    def from_local(
        local_tensor: Tensor,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        run_check: bool = False,
        shape: Sequence[int] | None = None,
        stride: Sequence[int] | None = None,
        grad_placements: Sequence[Placement] | None = None,
    ) -> DTensor:
        """The tensor of which each rank passes its own shard. Shares memory with it, and is differentiable.

        Without `shape` the ranks exchange the sizes of their shards, which may be ragged. With `shape`
        nothing is sent, and each shard must be the one that `placements` gives its rank. The result
        has the shards' memory order; with `shape`, it has `stride`. `run_check` compares the dtypes, and
        replaces replicas with the first one. `grad_placements` is the layout whose shard becomes the
        gradient of `local_tensor`.
        """
        return DTensor._from_local(local_tensor, device_mesh, placements, run_check, shape, stride, grad_placements)

    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's shard. Shares memory, and is differentiable. One rank may call it alone.

        If the ranks go on to do different work with a replica, pass `Partial()` in `grad_placements`
        for that mesh dim, so that their gradients are summed. After an in-place write to that result, or to this
        tensor, do not use the other: backward would raise.
        """
        return self._to_local(grad_placements)

    _local_tensor = property(
        lambda self: raw_memory.local_data(self), lambda self, x: raw_memory.set_local_data(self, x)
    )

    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """The global value as a plain tensor, on every rank. Differentiable; see `to_local`."""
        return self._full_tensor(grad_placements)

    def redistribute(
        self,
        device_mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
        *,
        async_op: bool = False,
        forward_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
    ) -> DTensor:
        """The same values in another layout, on this mesh or any other. Differentiable.

        The data travels and arrives as `forward_dtype`, and the gradient travels as `backward_dtype`.
        With `async_op` the call returns at once, and the first use of the result waits.

        By default the mesh is the tensor's own, and the gradient travels in the source's dtype. It always arrives in
        that dtype, on the source's device. The result has its own memory, unless nothing changes: then it is a view.
        Different reductions on several mesh dims run in the order of the dims.

        While an `async_op` is under way you may write to the source, and later collectives queue behind it. Its
        backward is not asynchronous.
        """
        return self._redistribute(device_mesh, placements, async_op, forward_dtype, backward_dtype)

    def _relayout(self, layout: Layout) -> DTensor:
        return reading.relayout(self, layout)

    # Metadata, answered without dispatch

    shape = _of_spec("shape")
    ndim = _of_spec("ndim")
    dtype = _of_spec("dtype")
    device = _of_spec("device")
    layout, is_nested, is_sparse = _of_local("layout"), _of_local("is_nested"), _of_local("is_sparse")
    is_cpu, is_cuda, is_meta = _of_local("is_cpu"), _of_local("is_cuda"), _of_local("is_meta")
    is_floating_point, is_complex = _of_local("is_floating_point"), _of_local("is_complex")
    is_conj, is_neg, is_inference = _of_local("is_conj"), _of_local("is_neg"), _of_local("is_inference")
    element_size, is_pinned, is_shared = _of_local("element_size"), _of_local("is_pinned"), _of_local("is_shared")
    record_stream, _version = _of_local("record_stream"), _of_local("_version")
    is_contiguous = _of_spec("meta.is_contiguous")

    def numel(self) -> int:
        return math.prod(self._spec.shape)

    def dim(self) -> int:
        return self._spec.ndim

    def size(self, dim: Any = None) -> Any:
        return self._spec.shape if dim is None else self._spec.meta.size(dim)

    def stride(self, dim: Any = None) -> Any:
        return self._spec.strides if dim is None else self._spec.meta.stride(dim)

    def __len__(self) -> int:
        return len(self._spec.meta)

    def contiguous(self, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
        return self if self.is_contiguous(memory_format=memory_format) else self.clone(memory_format=memory_format)

    # Raw memory

    def data_ptr(self) -> int:
        """Unless this rank holds the whole tensor, an address that can be compared, and that C code refuses."""
        return raw_memory.data_ptr(self)

    const_data_ptr = data_ptr

    def untyped_storage(self) -> torch.UntypedStorage:
        """That of the local tensor, with the limits of `data_ptr`. A compiler needs the wrapper's own."""
        if not _is_compiling():
            return raw_memory.storage(self, typed=False)
        with torch_private.DisableTorchFunctionSubclass():
            return Tensor.untyped_storage(self)

    def storage(self) -> Any:
        return raw_memory.storage(self, typed=True)

    _typed_storage = storage

    def storage_offset(self) -> Any:
        if not _is_compiling():
            return raw_memory.storage_offset(self)
        with torch_private.DisableTorchFunctionSubclass():
            return Tensor.storage_offset(self)

    def share_memory_(self) -> DTensor:
        self._local.share_memory_()
        return self

    def numpy(self, *, force: bool = False) -> Any:
        """The global value. Unless the tensor is replicated, this communicates and the array is read-only."""
        return raw_memory.array(self, "numpy", force=force)

    def __array__(self, dtype: Any = None) -> Any:
        return raw_memory.array(self, "__array__", dtype)

    @property
    def __cuda_array_interface__(self) -> Any:
        return (raw_memory.shared(self) if self.is_cuda else self._local).__cuda_array_interface__

    def __dlpack__(self, **options: Any) -> Any:
        return raw_memory.shared(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._local.__dlpack_device__()

    # Values

    item, tolist = _of_whole("item"), _of_whole("tolist")
    __bool__, __int__, __index__ = _of_whole("__bool__"), _of_whole("__int__"), _of_whole("__index__")
    __float__, __complex__ = _of_whole("__float__"), _of_whole("__complex__")

    apply_, map_, map2_ = _through_copy("apply_"), _through_copy("map_"), _through_copy("map2_")

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        shown = "<a copy from before a write to its base>" if aliasing.is_outdated(self) else repr(self._local)
        return (
            f"DTensor(local_tensor={shown}, shape={tuple(self.shape)}, "
            f"device_mesh={self.device_mesh}, placements={self.placements})"
        )

    def __format__(self, format_spec: str) -> str:
        at_hand = not self._layout.partial and self._spec.mesh.coordinate is not None and not self.is_meta
        if self.ndim == 0 and (format_spec or at_hand):
            return format(self.item(), format_spec)
        return format(repr(self), format_spec)

    # Autograd

    grad_fn, is_leaf, output_nr = _of_graph("grad_fn"), _of_graph("is_leaf"), _of_graph("output_nr")
    retains_grad = _of_graph("retains_grad")
    grad_dtype = _of_local("grad_dtype")

    @property
    def requires_grad(self) -> bool:
        return self._local.requires_grad or reading.bridged(self).requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    def _meant(self) -> Tensor | None:
        """The tensor that has the gradient and the hooks in its place, if any."""
        return None if self._original is None or _is_compiling() else self._original.meant_by(self)

    def retain_grad(self) -> None:
        if (original := self._meant()) is not None:
            original.retain_grad()
        reading.bridged(self).retain_grad()

    def requires_grad_(self, requires_grad: bool = True) -> DTensor:
        if self._original is not None:
            self._original.before_requires_grad(self, requires_grad)
        reading.set_requires_grad(self, requires_grad)
        return self

    @property
    def grad(self) -> Any:
        if self._grad_keeper is not None:
            return self._grad_keeper.get()
        if self._original is not None and (original := self._meant()) is not None:
            return original.grad
        local, known = self._local.grad, self._grad_wrapper
        if known is None or known._local is not local:
            known = self._grad_wrapper = None if local is None else graph.wrap_grad(self, local)
        return known

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        if self._grad_keeper is not None:
            return self._grad_keeper.set(value)
        if self._original is not None and (original := self._meant()) is not None:
            original.grad = graph.unwrap_gradient(value, None) if type(original) is Tensor else value
        else:
            graph.set_grad(self, value)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    @property
    def data(self) -> Any:
        return aliasing.data_of(self)

    @data.setter
    def data(self, value: Tensor) -> None:
        rebinding.set_data(self, value)
        if self._grad_of is not None:
            graph.follow_new_data(self, value)

    def register_hook(self, hook: Callable[[Any], Tensor | None]) -> RemovableHandle:
        if (original := self._meant()) is None:
            return graph.register_hook(self, hook)
        if isinstance(original, DTensor):
            return original.register_hook(hook)
        return graph.register_plain_hook(original, self._spec, hook)

    def register_post_accumulate_grad_hook(self, hook: Callable[[Any], None]) -> RemovableHandle:
        if (original := self._meant()) is not None:
            return original.register_post_accumulate_grad_hook(hook)
        return leaf_hooks.after_accumulation(self._local, lambda: hook(self))

    # Copies

    def _attributes(self) -> dict[str, Any]:
        """What users and `nn.Parameter` have set on this object."""
        ours = DTensor.__annotations__
        return {name: value for name, value in vars(self).items() if name not in ours}

    def __deepcopy__(self, memo: dict[int, Any]) -> DTensor:
        local = reading.local_of(self)
        if isinstance(self, torch.nn.Parameter):  # whose copy has no gradient, and no storage but its own
            local = local.detach().clone().requires_grad_(local.requires_grad)
        else:
            local = copy.deepcopy(local, memo)
        # Exposed, since a shard that was copied with it shares its memory.
        twin = memo[id(self)] = aliasing.wrap_exposed(local, self._spec)
        if self._cell is not None and not isinstance(self, torch.nn.Parameter):
            twin._cell, twin._offset = copy.deepcopy(self._cell, memo), self._offset
            twin._mirror = copy.deepcopy(self._mirror, memo)
        history.give(twin, history.of(self))
        aliasing.follow_gradient(twin)
        vars(twin).update(copy.deepcopy(self._attributes(), memo))
        return twin


@formats.ordinary
class SparseDTensor(DTensor):
    """The sparse gradient of an embedding table. `ops/tables/sparse.py` gives it its methods."""

    DIRECT = _HOT_METHODS.split()


@contextlib.contextmanager
def seen_by_modes() -> Iterator[None]:
    """The direct methods skip a `TorchFunctionMode`. Within the block they are PyTorch's own, which do not."""
    direct = {name: vars(DTensor)[name] for name in _HOT_METHODS.split()}
    try:
        for name in direct:
            setattr(DTensor, name, getattr(Tensor, name))
        yield
    finally:
        for name, method in direct.items():
            setattr(DTensor, name, method)


def as_sparse(tensor: DTensor) -> DTensor:
    """For a new wrapper whose local tensor may be sparse. `wrap` is too hot to ask."""
    if tensor._local.is_sparse:
        tensor.__class__ = SparseDTensor
    return tensor


def implements(name: str, kind: Callable[[Any], Any] = lambda function: function) -> Callable[[F], F]:
    """Makes a function the method `name` that DTensor's body declares. `kind` is `staticmethod` or `property`."""
    if name not in DTensor.__annotations__ or name in vars(DTensor):
        raise TypeError(f"DTensor has no open declaration of {name}.")

    def attach(function: F) -> F:
        setattr(DTensor, name, kind(function))
        return function

    return attach


def wrap(local: Tensor, spec: Spec) -> DTensor:
    # The wrapper mirrors `requires_grad`, so that C++ autograd cannot take it for a constant unnoticed.
    tensor = _make_wrapper(
        DTensor, spec.shape, spec.strides, None, None, spec.dtype, _STRIDED, spec.device, False, local.requires_grad
    )
    _forbid_data_pointer(tensor)  # it has no memory, and C++ would otherwise be handed a null pointer
    tensor._local, tensor._spec = local, spec
    return tensor


def arriving(wait: Callable[[], Tensor], spec: Spec, source: Tensor) -> DTensor:
    """A tensor whose data is on its way. It has no `_local` of its own, so the first use waits: see `_Arrival`."""
    differentiable = spec.dtype.is_floating_point or spec.dtype.is_complex
    tensor = wrap(source if differentiable and torch.is_grad_enabled() else source.detach(), spec)
    del tensor._local
    tensor._fetch = lambda: (wait(), True)
    return tensor


def held_by(tensor: Tensor) -> Tensor:
    """The memory that this rank has of a tensor of either kind. To read values, use `reading.local_of`."""
    return tensor._local if isinstance(tensor, DTensor) else tensor


def is_dynamos(tensor: Tensor) -> bool:
    """Whether it is one of the fake tensors that Dynamo traces the single-device program with."""
    if isinstance(tensor, DTensor):
        return type(tensor._spec) is not Spec
    return isinstance(tensor, torch_private.FakeTensor) and not phase.lowering


# The one circle of imports: these modules hold the code of the methods above, and need the class.
from shardwise.tensor.autograd import graph  # noqa: E402
from shardwise.tensor.core import aliasing, raw_memory, reading, rebinding  # noqa: E402
