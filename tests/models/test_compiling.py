"""`parallelize(compile=...)`."""

import copy
from unittest import mock

import pytest
import torch

import shardwise
from shardwise import ShardwiseError
from shardwise.models.compiling import compile_blocks
from tests.models import zoo
from tests.models.compare import check_generation, check_training, twins
from tests.models.pp import programs
from tests.ranks import on_ranks

GRAPHS = []


def counting():
    if "counting" not in torch.compiler.list_backends():
        torch._dynamo.register_backend(lambda graph, inputs: GRAPHS.append(graph) or graph, "counting")
    torch.compiler.reset()
    GRAPHS.clear()
    return "counting"


def batch(rows, length):
    ids = torch.randint(3, zoo.VOCABULARY, (rows, length))
    return {"input_ids": ids, "labels": ids, "use_cache": False}


@pytest.mark.parametrize(("axis", "name"), [("tp", "llama"), ("tp", "gpt2"), ("dp", "llama")])
@on_ranks(2)
def test_one_graph_serves_all_blocks_and_sizes(axis, name):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    model, reference = twins(zoo.build(name).eval(), mesh, compile=counting())
    check_training(model, reference, [batch(4, 7), batch(5, 9), batch(6, 6)])
    assert len(GRAPHS) == 1


@pytest.mark.parametrize(("axis", "checkpointing"), [("dp", True), ("tp", "selective")])
@on_ranks(2)
def test_a_block_is_compiled_once_and_runs_again_in_backward(axis, checkpointing):
    def backend(graph, _):
        GRAPHS.append(graph)
        return lambda *inputs: runs.append(None) or graph(*inputs)

    counting()
    runs, mesh = [], shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    torch._dynamo.register_backend(backend, name := f"counting_runs_on_{axis}")
    model, reference = twins(zoo.build("llama").train(), mesh, compile=name, activation_checkpointing=checkpointing)
    check_training(model, reference, [batch(4, 7), batch(5, 9)])
    with shardwise.checked():
        loss, before = model(**batch(6, 6)).loss, len(runs)
    loss.backward()
    assert len(GRAPHS) == 1 and len(runs) - before == len(model.model.layers)


@on_ranks(2, names=("tp",))
def test_a_growing_cache_compiles_nothing_more(mesh):
    model, reference = twins(zoo.build("llama"), mesh, compile=counting())
    with shardwise.checked():
        check_generation(model, reference, {"input_ids": torch.randint(3, 53, (2, 4))})
    with torch.compiler.set_stance("fail_on_recompile"):
        check_generation(model, reference, {"input_ids": torch.randint(3, 53, (3, 9))})
    assert len(GRAPHS) == 2  # for the prompt, and for a token


@pytest.mark.parametrize(
    ("axis", "name", "options"),
    [
        ("pp", "llama", {"activation_checkpointing": True}),
        ("ep", "mixtral", {}),
    ],
)
@on_ranks(2)
def test_under_the_other_axes(axis, name, options):
    mesh = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,))
    model, reference = twins(zoo.build(name).train(), mesh, compile=counting(), **options)
    check_training(model, reference, [batch(4, 7)])
    assert GRAPHS
    if axis == "pp":
        check_generation(model, reference, {"input_ids": torch.randint(3, 53, (2, 4))})


@on_ranks(2, names=("tp",))
def test_a_hook_a_flag_and_a_side_effect_are_never_stale(mesh):
    class Model(programs.Plain):
        depth = 2

        class block(programs.Block):
            calls, doubles = None, False

            def forward(self, x):
                self.calls.append(x.size(1))
                return super().forward(x) * (2 if self.doubles and x.size(1) > 4 else 1)

    base = Model()
    for block in base.blocks:
        block.calls = []
    model, reference = twins(base, mesh, compile=counting())
    changes = [
        lambda block: None,
        lambda block: setattr(block, "doubles", True),
        lambda block: block.up.register_forward_hook(lambda module, args, y: y.softmax(-1)),
    ]
    for change in changes:
        for each in (model, reference):
            change(each.blocks[1])
        check_training(model, reference, [programs.batch(length=4), programs.batch(length=5)])
    assert [block.calls for block in model.blocks] == [block.calls for block in reference.blocks]
    check_training(copy.deepcopy(model), copy.deepcopy(reference), [programs.batch()])


@on_ranks(2, names=("tp",))
def test_what_changes_between_two_searches_is_never_stale(mesh):
    """Dynamo by default misses a module's first hook, a global one, and a class's new forward."""
    model, reference = twins(zoo.build("llama", num_hidden_layers=1).eval(), mesh, compile=counting())
    ids = torch.randint(3, 53, (2, 4))

    def compare():
        options = {"max_new_tokens": 1, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        torch.testing.assert_close(*[each.generate(ids, **options).logits for each in (model, reference)])

    def negated(module, args):
        return -args[0] if isinstance(module, torch.nn.Linear) else None

    compare()
    with torch.nn.modules.module.register_module_forward_pre_hook(negated):
        compare()
    with mock.patch.object(type(model.model.layers[0].mlp), "forward", lambda self, x: x.sin()):
        compare()
    for each in (model, reference):
        each.model.layers[0].mlp.act_fn.register_forward_hook(lambda module, args, y: y + 1)
    compare()
    up = model.model.layers[0].mlp.up_proj
    up.weight = torch.nn.Parameter(up.weight.detach().redistribute(placements=[shardwise.Shard(1)]))
    compare()


def test_a_method_that_is_replaced_on_its_class_is_never_stale():
    class Helper:
        def __getitem__(self, x):
            return x + 1

        def made(self, x):
            return x + 2

    class Base(torch.nn.Module):
        def forward(self, x):
            return x + 3

        def inherited(self, x):
            return x + 4

    class Block(Base):
        scale = property(lambda self: 2)

        def __init__(self):
            super().__init__()
            self.helper, self.inner = Helper(), Base()

        def forward(self, x):
            x = self.inherited(self.of_class(self.static(self.inner(x))))
            return Helper().made(self.helper[x]) * self.scale

        @classmethod
        def of_class(cls, x):
            return x + 5

        @staticmethod
        def static(x):
            return x + 6

    def other(*args):
        return -args[-1]

    block, reference, x = Block(), Block(), torch.ones(3)
    compile_blocks([block], counting())
    changes = [(Helper, "__getitem__"), (Helper, "made"), (Base, "inherited")]
    changes = [(*place, other) for place in (*changes, (Base, "forward"), (Block, "forward"))]
    changes += [(Block, "inherited", lambda self, x: x * 7)]
    changes += [(Base, "__call__", other), (Block, "of_class", classmethod(other))]
    changes += [(Block, "static", staticmethod(other)), (Block, "scale", property(lambda self: 3))]
    for change in changes:
        assert torch.equal(block.forward(x), reference.forward(x))
        with mock.patch.object(*change):
            assert torch.equal(block.forward(x), reference.forward(x)), change
    assert len(GRAPHS) == 1 + len(changes)


@pytest.mark.parametrize("wrong", ["fast", 1, None])
def test_an_unknown_backend_is_refused(wrong):
    mesh = shardwise.init_device_mesh("meta", (2,), mesh_dim_names=("tp",))
    with pytest.raises(ShardwiseError, match="name of a backend"):
        shardwise.parallelize(programs.Plain(), mesh, compile=wrong)


@pytest.mark.parametrize(("axis", "options"), [("cp", {}), ("tp", {"sequence_parallel": True}), ("tp", None)], ids=str)
@on_ranks(2)
def test_other_lengths_compile_nothing_where_the_sequence_or_the_vocabulary_is_sharded(axis, options):
    mesh, backend = shardwise.init_device_mesh("cpu", (2,), mesh_dim_names=(axis,)), counting()
    model, reference = twins(zoo.build("llama"), mesh, **({} if options is None else options | {"compile": backend}))
    if options is None:
        model.compile(backend=backend, dynamic=True)
    check_training(model, reference, [batch(5, 7)])
    count = len(GRAPHS)
    check_training(model, reference, [batch(3, 10), batch(7, 9)])
    assert 0 < count == len(GRAPHS)
