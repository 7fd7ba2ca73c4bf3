import subprocess
import sys

import pytest
import torch

import shardwise
from shardwise.tensor import self_check
from shardwise.tensor.core.reading import native_apply


def test_it_passes_on_this_torch_and_leaves_the_engine_alone(monkeypatch):
    monkeypatch.setattr(torch.autograd.Variable, "_execution_engine", None)  # its threads would break later forks
    self_check.run()


def test_it_fails_if_function_apply_escapes(monkeypatch):
    for owner in torch.autograd.Function.__mro__[:2]:
        monkeypatch.setattr(owner, "apply", native_apply)
    with pytest.raises(shardwise.ShardwiseError, match="private hook"):
        self_check.run()


def test_a_missing_name_fails_at_import():
    program = "import torch; del torch._C.DisableTorchFunctionSubclass; import shardwise"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "Shardwise needs torch._C.DisableTorchFunctionSubclass" in run.stderr


def test_import_is_silent_and_loads_nothing_optional():
    heavy = "torch._dynamo", "torch.distributed.tensor", "torch.distributed.fsdp", "transformers", "rich", "sympy"
    program = f"import sys, shardwise; print([name for name in {heavy} if name in sys.modules], end='')"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.stdout, run.stderr) == ("[]", "")
