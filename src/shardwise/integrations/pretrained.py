"""`save_pretrained` of Transformers, PEFT and diffusers, and the safetensors writer behind them."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from shardwise.base import formats
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.base.text import listed
from shardwise.checkpoint.huggingface import deferred, one_writer, prompts
from shardwise.comm.collectives import ledger
from shardwise.tensor.inner import held_by, is_whole

_WAY_OUT = (
    "Call shardwise.save(model, folder, format='huggingface') on every rank, or write what "
    "shardwise.full_state_dict(...) gives the first."
)


def save_pretrained(original: Callable[..., Any], model: Any, *args: Any, **kwargs: Any) -> Any:
    """All ranks call it if it has shards to write. Otherwise it is the library's own, and one rank may do."""
    call = inspect.signature(original).bind(model, *args, **kwargs)
    options = call.arguments.get("kwargs", {}) | call.arguments
    if not writes_shards(model, options):
        ledger.settle()  # an accelerator may not have compared the collectives behind these weights yet
        return original(model, *args, **kwargs)

    def write(state: Any) -> Any:
        if state is not None:
            (call.arguments if "state_dict" in call.arguments else call.arguments["kwargs"])["state_dict"] = state
        model.should_save_on_this_rank = bool  # Transformers would insist on the job's rank 0, in the mesh or not
        try:
            return original(*call.args, **call.kwargs)
        finally:
            del model.should_save_on_this_rank

    may_write, folder = options.get("is_main_process", True), options.get("save_directory")
    with prompts.computed(model, options.get("selected_adapters")):
        return one_writer.run(write, model, options.get("state_dict"), may_write=may_write, folder=folder)


def writes_shards(model: Any, options: Mapping[str, Any]) -> bool:
    given = options.get("state_dict")
    state = dict(model.named_parameters()) | dict(model.named_buffers()) if given is None else given
    names = _sharded(state)
    if not names or not getattr(model, "peft_config", None) or not _saves_adapters(model):
        return bool(names)
    adapters = options.get("selected_adapters") or list(model.peft_config)
    if any(adapter in name.split(".") for name in names for adapter in adapters):
        return True
    # The adapters came after the sharding, and are whole. Embeddings or biases of the base may be saved with them.
    from peft import get_peft_model_state_dict

    embeddings = options.get("save_embedding_layers", "auto")
    return any(_sharded(get_peft_model_state_dict(model, given, name, False, embeddings)) for name in adapters)


def _saves_adapters(model: Any) -> bool:
    """A model that PEFT has wrapped, or that has adapters of its own, saves those and not its weights."""
    return hasattr(type(model), "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def _sharded(state: Mapping[str, Any]) -> list[str]:
    return [name for name, tensor in state.items() if not all(map(is_whole, formats.parts(tensor)))]


def save_file(original: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None) -> None:
    values: Iterable[Any] = tensors.values() if isinstance(tensors, dict) else ()
    write = deferred.write_safetensors if any(isinstance(x, deferred.Deferred) for x in values) else original
    write(tensors, filename, metadata)


def refuse_shards(original: Callable[..., Any], tensors: Any, *args: Any) -> Any:
    """Often one rank alone writes a file, so gathering here could wait for ever."""
    if isinstance(tensors, dict) and (names := _sharded(tensors)):
        raise ShardwiseRuntimeError(
            f"safetensors writes one rank's memory, which holds only a part of {listed(names, 3)}. {_WAY_OUT}"
        )
    return original(tensors, *args)


def refuse_pickled_shards(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if names := _sharded(args[0] if args else kwargs.get("state_dict", {})):
        raise ShardwiseRuntimeError(f"This would write one rank's shards of {listed(names, 3)}. {_WAY_OUT}")
    return original(*args, **kwargs)


def _unsharded(cls: type) -> type:
    """`fully_shard` gives a module a subclass whose name starts with FSDP."""
    return vars(cls).get("_unsharded_class", cls)


def name_component(original: Callable[..., Any], module: Any) -> tuple[str, str]:
    library, name = original(module)
    cls = type(getattr(module, "_orig_mod", module))  # it may be compiled
    return library, _unsharded(cls).__name__ if name == cls.__name__ else name


def name_in_config(original: Callable[..., str], model: Any) -> str:
    cls, field = type(model), '"_class_name": "{}"'.format
    return original(model).replace(field(cls.__name__), field(_unsharded(cls).__name__))


def base_class(original: Callable[..., type], *args: Any, **kwargs: Any) -> type:
    return _unsharded(original(*args, **kwargs))


def is_complete(original: Callable[..., bool], tensor: Any) -> bool:
    return original(held_by(tensor))
