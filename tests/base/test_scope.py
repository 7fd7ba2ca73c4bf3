import pytest

import shardwise
from shardwise.base.scope import Role, Scope, entered, role_of, scoped


@scoped(lambda name, *_: Scope(operator=name))
def within(name, body):
    return body()


def operators():
    return [scope.operator for scope in entered.scopes]


def test_scopes_nest_and_exist_only_under_a_trace():
    assert within("a", operators) == []
    with shardwise.trace():
        assert within("a", lambda: within("b", operators)) == ["a", "b"]
        with pytest.raises(ZeroDivisionError):
            within("a", lambda: 1 / 0)
        assert operators() == []


def test_a_role_covers_the_packages_inside():
    assert role_of("shardwise.comm.collectives.transport.gloo").communicates
    assert role_of("shardwise.fsdp.unit").feature == "FSDP"
    assert role_of("shardwise.tensor.dtensor") == Role()
    assert role_of("shardwise_plugin.comm") is None
