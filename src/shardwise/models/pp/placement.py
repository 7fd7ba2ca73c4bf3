"""Which stage has each module and each weight of a model, also of those that it gains later."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from shardwise.base import torch_private
from shardwise.base.errors import ShardwiseRuntimeError
from shardwise.fsdp.module import FSDPModule
from shardwise.fsdp.sharding import Scheme
from shardwise.fsdp.unit import Unit
from shardwise.models.first_values import take_values
from shardwise.models.pp.plan import PipelinePlan
from shardwise.models.pp.stages import Stages
from shardwise.models.pp.weights import Slot, Weight, slots_in
from shardwise.tensor.dtensor import DTensor
from shardwise.tensor.inner import follow_gradient_by_hand


class Placement:
    """
    Attributes:
        stages_of: The modules that belong to stages. One that the model calls at two places may belong to two.
        home_of: Those whose weights all live on another rank, as a tied head's do, with that rank.
        names: Of all modules.
        scheme: How FSDP shards a parameter, if it does.
    """

    scheme: Scheme | None = None

    def __init__(self, model: nn.Module, stages: Stages, plan: PipelinePlan) -> None:
        self.model, self.stages, self.plan = model, stages, plan
        self.stages_of: dict[nn.Module, list[int]] = {}
        for stage, names in enumerate(plan.stages):
            for name in names:
                self.stages_of.setdefault(model.get_submodule(name), []).append(stage)
        self.weights: list[Weight] = []
        self._metas: set[Slot] = set()
        self._gradients: dict[Tensor, Tensor | None] = {}

    def _find_weights(self) -> list[Weight]:
        self.names = {module: name for name, module in self.model.named_modules()}
        readers: dict[nn.Module, set[int]] = defaultdict(set)
        for module, stages in self.stages_of.items():
            for part in module.modules() if module in self.names else ():
                readers[part].update(stages)
        slots: dict[Tensor, list[Slot]] = defaultdict(list)
        for module in self.names:
            # The code between blocks runs on every rank, and so may keep its own buffers there.
            for slot, tensor in slots_in(module, with_buffers=module in readers):
                slots[tensor].append(slot)
        return [self._weight(tensor, its_slots, readers) for tensor, its_slots in slots.items()]

    def _weight(self, tensor: Tensor, slots: list[Slot], readers: dict[nn.Module, set[int]]) -> Weight:
        stages = {stage for owner, _ in slots for stage in readers.get(owner, ())}
        inner = (min(readers[part]) for part in slots[0][0].modules() if part in readers)
        home = (min(stages) if stages else min(inner, default=len(self.plan.stages) - 1)) % self.stages.ranks
        is_listed = any(name not in torch_private.transient_buffer_names(owner) for owner, name in slots)
        is_everywhere = not (tensor.ndim and len(tensor) and is_listed)
        in_unit = isinstance(tensor, nn.Parameter) and len(stages) == 1 and all(owner in readers for owner, _ in slots)
        return Weight(tensor, slots, home, in_unit, is_everywhere)

    def drop_other_stages(self) -> list[Tensor]:
        """Before the other axes lay the model out. Returns the parameters that no FSDP unit may gather."""
        weights = self._find_weights()
        for weight in weights:
            self._drop(weight)
        return [weight.tensor for weight in weights if isinstance(weight.tensor, nn.Parameter) and not weight.in_unit]

    def _drop(self, weight: Weight) -> None:
        tensor = weight.tensor
        self._metas.update(weight.slots if tensor.is_meta else ())
        if tensor.grad is not None:
            self._gradients[tensor], tensor.grad = tensor.grad, None
        if not (self.stages.plays(weight.home) or weight.is_everywhere):
            weight.drop_values()

    def share_root(self, root: Unit, loose: list[Tensor]) -> None:
        """Every stage runs the root's unit, so it holds nothing. The `loose` parameters rest sharded all the same."""
        self.scheme = root.scheme
        root.take_no_more()
        for parameter in loose:
            root.scheme.apply(parameter, root.scheme.sharding_for(parameter))

    def settle(self) -> None:
        """After the other axes have."""
        homes = {weight.tensor: weight.home for weight in self.weights if weight.is_settled}
        self.weights = self._find_weights()
        for weight in self.weights:
            if weight.tensor in homes:
                self._check_home(weight, homes[weight.tensor])
            else:
                weight.settle(self.stages, is_meta=weight.slots[0] in self._metas)
            weight.in_unit &= hasattr(weight.tensor, "_sharding")
            weight.note_layout()
        for tensor, gradient in self._gradients.items():
            tensor.grad = gradient
        self._metas, self._gradients = set(), {}
        self._find_homes()
        self._seen = self._outline()

    def _check_home(self, weight: Weight, home: int) -> None:
        """A weight stays where it is. FSDP could not gather it for a module of another stage."""
        weight.home = home
        for module, stages in self.stages_of.items():
            slots = module._unit.slots if isinstance(module, FSDPModule) else ()
            if stages[0] % self.stages.ranks != home and any((x.owner, x.name) in weight.slots for x in slots):
                raise ShardwiseRuntimeError(
                    f"{self.names[module]} has been given a parameter of another stage of the pipeline. Tie weights "
                    "before parallelize."
                )

    def _find_homes(self) -> None:
        homes = {weight.tensor: weight.home for weight in self.weights}
        self.home_of: dict[nn.Module, int] = {}
        for module, stages in self.stages_of.items():
            own = {homes.get(tensor) for tensor in (*module.parameters(), *module.buffers())}
            if len(own) == 1 and (home := own.pop()) not in (None, stages[0] % self.stages.ranks):
                self.home_of[module] = home

    def _outline(self) -> list[Any]:
        """Taken at every call of the model."""
        modules, outline = [self.model], list[Any]()
        for module in modules:
            modules += [part for part in torch_private.submodules_of(module).values() if part is not None]
            outline += torch_private.parameters_of(module).values()
            outline += torch_private.buffers_of(module).values()
        return [*modules, *outline]

    def catch_up(self, on_change: Callable[[], None]) -> bool:
        """Places what the model has gained, such as LoRA's matrices or a new head. Returns whether there was any."""
        now, new = self._outline(), list[Weight]()
        is_same = len(now) == len(self._seen) and all(map(operator.is_, now, self._seen))
        if not (is_same and all(weight.is_settled for weight in self.weights)):
            on_change()
            known = {weight.tensor for weight in self.weights if weight.is_settled}
            if new := [weight for weight in self._find_weights() if weight.tensor not in known]:
                self._take_in(new)
            self.settle()
        for weight in self.weights:
            if isinstance(weight.tensor, DTensor):
                follow_gradient_by_hand(weight.tensor)
        return bool(new)

    def _take_in(self, new: list[Weight]) -> None:
        take_values([(weight.slots[0][1], weight.tensor) for weight in new], self.stages.mesh)
        for weight in new:
            if isinstance(weight.tensor, DTensor):  # computed from others, or given another shape
                self._metas.update(weight.slots if weight.tensor.is_meta else ())
                weight.unsettle(self.stages)
            else:
                self._drop(weight)
            if self.scheme is not None and isinstance(weight.tensor, nn.Parameter):
                self.scheme.apply(weight.tensor, self.scheme.sharding_for(weight.tensor))
