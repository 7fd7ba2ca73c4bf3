import pytest

from shardwise import checked, strict
from shardwise.base import modes


def test_modes_nest_and_end_with_their_block():
    before = (modes.state.checked, modes.state.strict)
    with pytest.raises(KeyError), checked(), strict():
        with checked(False):
            assert (modes.state.checked, modes.state.strict) == (False, True)
        assert modes.state.checked
        raise KeyError
    assert (modes.state.checked, modes.state.strict) == before


@pytest.mark.parametrize(("value", "expected"), [("1", True), ("TRUE", True), ("0", False), ("", False)])
def test_the_variable_turns_checking_on(monkeypatch, value, expected):
    monkeypatch.setenv("SHARDWISE_CHECKED", value)
    assert modes.State().checked is expected
