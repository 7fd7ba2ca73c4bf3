"""A module that gets a moved copy of its input, or an alias of its weight, and writes to it."""

import copy
import gc
import types
import weakref

import pytest
import torch
from torch import nn

import shardwise
from shardwise import ColwiseParallel, PrepareModuleInput, Replicate, RowwiseParallel, SequenceParallel, Shard
from tests.oracle import place, same
from tests.ranks import on_accelerator, on_ranks


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(6))

    def forward(self, x):
        x += self.scale
        return x


class Reusing(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layers = nn.Linear(6, 30), nn.ModuleList([Residual(), Residual()])

    def forward(self, x):
        hidden = self.first(x).unflatten(1, (5, 6)).clone()
        for layer in self.layers:
            layer(hidden)
        return hidden.square().sum()


def check_steps(model, reference, x):
    for _ in range(2):
        losses = model(x), reference(x)
        for loss in losses:
            loss.backward()
        same(*losses)
    same(*[[(p, p.grad) for p in each.parameters()] for each in (model, reference)])


@pytest.mark.parametrize("way", ["sequence", "prepare", "cp"])
@on_ranks(2, names=("cp",))
def test_the_caller_sees_a_write_to_a_moved_input(mesh, way):
    model = copy.deepcopy(reference := Reusing())
    if way == "cp":
        shardwise.parallelize(model, mesh)
    else:
        prepare = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(2))
        first = ColwiseParallel(output_layouts=Replicate(), use_local_output=way == "prepare")
        plan = {"first": first, "layers.*": prepare if way == "prepare" else SequenceParallel()}
        shardwise.parallelize_module(model, mesh, plan)
    check_steps(model, reference, torch.randn(2, 6))


@on_ranks(2, names=("cp",))
def test_a_write_to_a_returned_input_reaches_it(mesh):
    class Chained(Reusing):
        def forward(self, x):
            first = hidden = self.first(x).unflatten(1, (5, 6)).clone()
            for layer in self.layers:
                hidden = layer(hidden)
            return (first * hidden).sum()

    reference = Chained()
    check_steps(shardwise.parallelize(copy.deepcopy(reference), mesh), reference, torch.randn(2, 6))


@on_ranks(2)
def test_a_linear_layer_of_the_users_may_write_to_its_input(mesh):
    class Clamping(nn.Linear):
        def forward(self, x):
            return super().forward(x.relu_())

    layer, x = copy.deepcopy(reference := Clamping(6, 4)), torch.randn(4, 6)
    sharded = shardwise.distribute_tensor(x.clone(), mesh, [Shard(0)])
    with torch.no_grad():
        same((shardwise.parallelize_module(layer, mesh, ColwiseParallel())(sharded), sharded), (reference(x), x))


class Constrained(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(6, 6), nn.LayerNorm(6)
        self.norm.bias.decay = 3

    def forward(self, x):
        self.norm.weight.data = self.norm.weight.data * 2
        if self.norm.bias.grad is not None:
            self.norm.bias.grad = self.norm.bias.grad / 2
        decayed = [p for p in self.parameters() if isinstance(p, nn.Parameter)]
        return (self.norm(self.first(x)) * x).sum() + sum(getattr(p, "decay", 1) * p.sum() for p in decayed)


@on_ranks(2)
def test_the_alias_in_a_bucket_stands_for_its_parameter(mesh):
    reference, model = Constrained(), Constrained()
    model.load_state_dict(reference.state_dict())
    plan = {"first": RowwiseParallel(output_layouts=Shard(1)), "norm": SequenceParallel()}
    check_steps(shardwise.parallelize_module(model, mesh, plan), reference, torch.randn(2, 5, 6))


class Applying(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.layers, self.seen = function, nn.Sequential(nn.Linear(3, 3)), []

    def forward(self, x):
        return self.function(self, x)


def moving(model, mesh, way):
    """A copy of the model that moves its input."""
    model = copy.deepcopy(model)
    if way == "parallelize":
        return shardwise.parallelize(model, mesh)
    style = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(0))
    return shardwise.parallelize_module(model, mesh, style)


def saliency(module, x):
    before = module.layers(x)
    x.requires_grad = True
    module.kept = x
    return module.layers(x.sin()) + before


def forces(module, x):
    (slope,) = torch.autograd.grad(module.layers(x.requires_grad_()).sin().sum(), x, create_graph=True)
    x.requires_grad_(False)
    return slope


def attack(module, x):
    module.layers(x.requires_grad_()).sin().sum().backward(inputs=[x])
    step, x.grad = x.grad.clone(), None
    return module.layers(x + step)


def hooked(module, x):
    x.register_hook(lambda gradient: module.seen.append(gradient) or gradient * 2)
    x.retain_grad()
    return module.layers(x * torch.autograd.grad(x.sin().sum(), x)[0])


def hooked_around_a_write(module, x):
    x.register_hook(lambda gradient: gradient * 2)
    x.mul_(3).register_hook(lambda gradient: gradient + 1)
    return module.layers(x)


@pytest.mark.parametrize("way", ["parallelize", "prepare"])
@pytest.mark.parametrize("is_plain", [True, False])
@on_ranks(2, names=("dp",))
def test_hooks_and_requires_grad_reach_the_callers_tensor(mesh, way, is_plain):
    def run(model, x):
        results = []
        for _ in range(2):
            given = x.requires_grad_() * 2 if model.function in (hooked, hooked_around_a_write) else x
            before = given * 5
            loss = model(given).square().sum() + before.sum() + given.sin().sum()
            slope = torch.autograd.grad(loss, x, retain_graph=True) if x.requires_grad else None
            loss.backward()
            results.append((loss, slope, given.requires_grad, given.grad if given.retains_grad else None))
        return results, x.grad, model.seen, getattr(model, "kept", x).grad, [p.grad for p in model.parameters()]

    for function in (saliency, forces, attack, hooked, hooked_around_a_write):
        reference, x = Applying(function), torch.randn(5, 3)
        given = x.clone() if is_plain else shardwise.distribute_tensor(x.clone(), mesh, [Replicate()])
        same(run(moving(reference, mesh, way), given), run(reference, x))
    with pytest.raises(shardwise.ShardwiseError, match="retains its gradient"):
        moving(Applying(lambda module, x: x.retain_grad() or x.mul_(2)), mesh, way)(given * 2)


@on_accelerator(2, names=("tp",))
def test_an_input_from_the_host_gets_its_gradient(mesh):
    reference, x = Applying(lambda module, x: module.layers(x.requires_grad_())), torch.randn(5, 3)
    for name in ("tp", "dp"):
        own = shardwise.init_device_mesh(mesh.device_type, (2,), mesh_dim_names=(name,))
        ours, theirs = x.clone(), x.clone()
        moving(reference, own, "parallelize")(ours).sin().sum().backward()
        reference(theirs).sin().sum().backward()
        same(ours.grad, theirs.grad)


WRITES = {
    "operator": lambda module, x: module.layers(x.mul_(2)),
    "view": lambda module, x: x[:, 1].zero_().sum() + module.layers(x),
    "data": lambda module, x: module.layers(x + x.data.clamp_(0, 1)),
}


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("write", WRITES)
@on_ranks(2)
def test_a_write_in_compiled_code(mesh, write, fullgraph):
    def step(model, x):
        hidden = x.sin()
        return model(hidden) + hidden, hidden

    torch.compiler.reset()
    reference, x = Applying(WRITES[write]), torch.randn(5, 3, requires_grad=True)
    model, given = moving(reference, mesh, "prepare"), x.detach().requires_grad_()
    results = torch.compile(step, backend="aot_eager", fullgraph=fullgraph)(model, given), step(reference, x)
    for output, _ in results:
        output.square().sum().backward()
    same((results[0], given.grad), (results[1], x.grad))


@pytest.mark.parametrize("fullgraph", [False, True])
@on_ranks(2)
def test_a_write_under_another_name_in_compiled_code(mesh, fullgraph):
    torch.compiler.reset()
    state = torch.zeros(4, 3)
    model = moving(Applying(lambda module, x: state.add_(1) + x), mesh, "prepare")
    with pytest.raises(RuntimeError, match="under another name"):
        torch.compile(lambda x: model(x) * 2, backend="aot_eager", fullgraph=fullgraph)(state)


@on_ranks(2)
def test_a_module_passes_on_only_the_writes_to_its_own_copy(mesh):
    reference, x = Applying(lambda module, x: module.layers(x) + x.mul_(2)), torch.randn(5, 3)
    model, given = moving(reference, mesh, "prepare"), x.clone()
    style = PrepareModuleInput(input_layouts=Shard(0), desired_input_layouts=Shard(0))
    shardwise.parallelize_module(model.layers, mesh, style)
    with torch.no_grad():
        same((model(given), given), (reference(x), x))


@on_ranks(2, names=("dp",))
def test_an_input_that_is_cast_gets_its_gradient(mesh):
    reference, x = Applying(lambda module, x: x.requires_grad_().square()), torch.randint(9, (5, 3)).float()
    model = shardwise.parallelize(reference, mesh, mixed_precision=torch.bfloat16)
    for given in (x.clone(), shardwise.distribute_tensor(x, mesh, [Shard(0)])):
        model(given).sum().backward()
        same(given.grad, 2 * x)


@on_ranks(2)
def test_a_later_write_to_a_returned_input_in_compiled_code(mesh):
    def step(model, x, is_read_again):
        hidden = x.sin()
        result = model(hidden).mul_(2)
        return result + hidden if is_read_again else result

    torch.compiler.reset()
    reference, x = Applying(lambda module, x: x), torch.randn(5, 3)
    model, compiled = moving(reference, mesh, "prepare"), torch.compile(step, backend="eager", fullgraph=True)
    for model.function in (lambda module, x: x.add_(1), reference.function):
        reference.function = model.function
        same(compiled(model, x, False), step(reference, x, False))
    with pytest.raises(RuntimeError, match="would miss the input"):
        compiled(model, x, True)
    with pytest.raises(RuntimeError, match="would miss the input"):
        torch.compile(lambda x: model(x).mul_(2), backend="eager")(x)


@pytest.mark.parametrize("where", ["eager", "inputs", "graph"])
@on_ranks(2)
def test_a_write_to_one_of_two_inputs_that_share_memory(mesh, where):
    class Pair(nn.Module):
        def forward(self, x, y):
            return x.mul_(2) + y

    def split(model, base, start):
        return model(base[:, :3], base[:, start : start + 3])

    torch.compiler.reset()
    style = PrepareModuleInput(input_layouts=(Replicate(),) * 2, desired_input_layouts=(Shard(0),) * 2)
    model, ours, theirs = shardwise.parallelize_module(Pair(), mesh, style), torch.ones(4, 6), torch.ones(4, 6)
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": False}
    call = torch.compile(lambda x, y: model(x, y), **options) if where == "inputs" else model
    run = torch.compile(split, **options) if where == "graph" else split
    same(call(ours.clone(), ours), Pair()(theirs.clone(), theirs))
    same((run(call, ours, 3), ours), (split(Pair(), theirs, 3), theirs))
    torch.compiler.reset()  # as on one device, a graph serves only inputs that overlap as its first ones did
    with pytest.raises(RuntimeError, match="shares memory with another input"):
        run(call, ours, 2)


@pytest.mark.parametrize("is_plain", [True, False])
@on_ranks(2, names=("dp",))
def test_writes_and_an_input_that_is_cast(mesh, is_plain):
    def cast(model):
        if not is_plain:
            return shardwise.parallelize(model, mesh, mixed_precision=torch.bfloat16)
        return shardwise.fully_shard(model, mesh=mesh, mp_policy=shardwise.MixedPrecisionPolicy(torch.bfloat16))

    def run(model):
        x = torch.arange(15.0).view(5, 3).requires_grad_()
        hidden = x + 1
        (model(hidden).float() + hidden).sum().backward()
        return hidden, x.grad

    reference = Applying(lambda module, x: x.mul_(2) + 1)
    model = cast(copy.deepcopy(reference))
    same(run(model), run(reference))


def with_hooked_input(layer, x, use):
    """The input is also used beside the layer, as by a residual connection."""
    seen = []
    if use == "write before":
        handle = layer.register_forward_pre_hook(lambda module, args: seen.append(args[0].mul_(2)))
    elif use == "retain":
        handle = layer.register_forward_hook(lambda module, args, out: seen.append(args[0]) or args[0].retain_grad())
    else:
        handle = layer.register_forward_hook(lambda module, args, out: seen.append(args[0]))
    hidden = x * 3
    loss = layer(hidden).sin().sum() + hidden.cos().sum()
    handle.remove()
    if use == "hook":
        seen[0].register_hook(lambda gradient: gradient * 2)
    gradients = torch.autograd.grad(loss, seen[0] if use == "grad" else x)
    if use == "write after":
        with torch.no_grad():
            seen[0].neg_()
    return hidden, gradients, seen[0].grad if use == "retain" else None


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel, SequenceParallel])
@on_ranks(2)
def test_a_users_hook_gets_the_callers_input(mesh, style):
    reference = nn.LayerNorm(6) if style is SequenceParallel else nn.Linear(6, 6)
    layer = shardwise.parallelize_module(copy.deepcopy(reference), mesh, style())
    x = torch.randn(2, 3, 6, requires_grad=True)
    inputs = [place(x, mesh, placement) for placement in (Replicate(), Shard(0), Shard(1))]
    for given in inputs if style is SequenceParallel else [x, *inputs]:
        for use in ("write before", "write after", "retain", "hook", "grad"):
            same(with_hooked_input(layer, given, use), with_hooked_input(reference, x, use))


@on_ranks(2)
def test_a_hooked_input_is_freed_without_the_collector(mesh):
    layer = shardwise.parallelize_module(nn.Linear(6, 6), mesh, ColwiseParallel())
    layer.register_forward_hook(lambda module, args, out: None)
    x = torch.randn(2, 6, requires_grad=True)
    gc.disable()
    try:
        for given in (x, place(x, mesh, Shard(0))) * 2:
            hidden = given * 3
            layer(hidden).sum().backward()
            reference = weakref.ref(hidden)
            del hidden
            assert reference() is None
    finally:
        gc.enable()


@on_ranks(2)
def test_a_compiled_hook_may_not_write_to_a_moved_input_that_is_read_again(mesh):
    layer = shardwise.parallelize_module(copy.deepcopy(reference := nn.Linear(6, 6)), mesh, ColwiseParallel())
    x = torch.randn(3, 6, requires_grad=True)
    for each in (layer, reference):
        each.register_forward_pre_hook(lambda module, args: args[0].mul_(2))
    same(torch.compile(lambda x: layer(x * 3), backend="aot_eager")(x), reference(x * 3))
    with torch.no_grad():
        hidden = x * 3
        same([torch.compile(layer, backend="aot_eager")(hidden), hidden], [reference(x * 3), x * 6])
    with pytest.raises(Exception, match="gave it to a hook"):
        torch.compile(layer, backend="aot_eager")(x * 3)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@on_ranks(2)
def test_a_compiled_forward_hook_may_not_write_to_a_moved_input_that_is_read_again(mesh, style):
    layer = shardwise.parallelize_module(copy.deepcopy(reference := nn.Linear(6, 6)), mesh, style())
    x = torch.randn(4, 6)
    for each in (layer, reference):
        each.requires_grad_(False).register_forward_hook(lambda module, args, out: out + args[0].mul_(2))
    rows = place(x, mesh, Shard(0))
    same(torch.compile(lambda x: layer(x * 3), backend="aot_eager", fullgraph=True)(rows), reference(x * 3))
    with pytest.raises(Exception, match="gave it to a hook"):
        torch.compile(lambda x: layer(x) + x, backend="aot_eager")(rows)


@on_ranks(2)
def test_a_users_hook_gets_the_callers_input_of_multihead_attention(mesh):
    def run(model):
        seen = []
        model[1].self_attn.register_forward_hook(lambda module, args, out: seen.extend(args))
        loss = model(x).sin().sum()
        assert seen[0] is seen[1] is seen[2]
        return torch.autograd.grad(loss, seen[0])

    reference = nn.Sequential(nn.Linear(8, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    x = torch.randn(2, 4, 8)
    tp = shardwise.init_device_mesh(mesh.device_type, (2,), mesh_dim_names=("tp",))
    same(run(shardwise.parallelize(copy.deepcopy(reference), tp)), run(reference))


def rectifying(layer, x):
    layer.kept = x.relu_()
    return nn.functional.linear(x, layer.weight, layer.bias)


class Rectifying(nn.Linear):
    forward = rectifying


class Decorated(nn.Linear):
    forward = torch.autocast("cpu", enabled=False)(rectifying)


class Keeping(nn.Linear):
    def forward(self, x):
        self.kept = x
        return super().forward(x)


@pytest.mark.parametrize("style", [ColwiseParallel, RowwiseParallel])
@pytest.mark.parametrize("kind", [nn.Linear, Rectifying, Decorated, Keeping])
@on_ranks(2)
def test_a_layers_own_forward_gets_the_callers_input(mesh, style, kind):
    def run(layer, x):
        hidden = x * 3
        loss = layer(hidden).sin().sum() + hidden.cos().sum()
        return hidden, torch.autograd.grad(loss, [x, layer.weight, *[layer.kept] * (kind is Keeping)])

    reference = kind(6, 6)
    layer = shardwise.parallelize_module(copy.deepcopy(reference), mesh, style())
    for each in (layer, reference) if kind is nn.Linear else ():
        each.forward = types.MethodType(rectifying, each)
    x = torch.randn(2, 3, 6, requires_grad=True)
    for given in (x, *(place(x, mesh, placement) for placement in (Replicate(), Shard(1), Shard(2)))):
        same(run(layer, given), run(reference, x))


@pytest.mark.parametrize("way", ["replicated", "sequence", "parallelize"])
@on_ranks(2, names=("tp",))
def test_an_output_that_an_earlier_hook_keeps_sees_later_writes(mesh, way):
    def run(model):
        model(x).add_(x)
        kept[-1].sin().sum().backward()
        with torch.no_grad():
            model(x).relu_()
        return kept[-2:], [p.grad for p in model.parameters()]

    kept, x = [], torch.randn(2, 3, 6)
    reference = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 6))
    reference[2].register_forward_hook(lambda module, args, out: kept.append(out))
    model = copy.deepcopy(reference)
    if way == "parallelize":
        shardwise.parallelize(model, mesh)
    else:
        rows = RowwiseParallel(output_layouts=Shard(1) if way == "sequence" else None)
        shardwise.parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": rows})
    same(run(model), run(reference))


@pytest.mark.parametrize("is_plain", [True, False])
@on_ranks(2)
def test_a_later_write_to_a_prepared_input_that_the_module_keeps(mesh, is_plain):
    def run(module, x):
        hidden = x * 2
        module(hidden)
        module.seen[0].relu_()
        return hidden, torch.autograd.grad(hidden.square().sum(), x)

    reference = Applying(lambda module, x: module.seen.append(x) or x + 1)
    style = PrepareModuleInput(input_layouts=Replicate(), desired_input_layouts=Shard(1))
    module, x = shardwise.parallelize_module(copy.deepcopy(reference), mesh, style), torch.randn(2, 3).requires_grad_()
    same(run(module, x if is_plain else place(x, mesh, Shard(0))), run(reference, x))
