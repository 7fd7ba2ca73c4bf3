"""Graphs that can be replayed, as `torch.cuda.CUDAGraph` can. Unlike its capture, this one also runs the kernels."""

import torch

from shardwise import patches
from shardwise.base import patching
from tests.simulator import streams


class Graph:
    def capture_begin(self):
        self._capture = streams.capturing()
        self._steps = self._capture.__enter__().steps = []

    def capture_end(self):
        self._capture.__exit__(None, None, None)

    def replay(self):
        """All on the current stream. The steps hold their tensors, as a graph's pool holds their memory."""
        with torch.inference_mode():
            for step in self._steps:
                step()

    def reset(self):
        self._steps = None

    def __enter__(self):
        self.capture_begin()
        return self

    def __exit__(self, *_):
        self.capture_end()


def install():
    """Shardwise makes the same changes to it as to PyTorch's."""
    theirs = "torch.cuda.graphs:CUDAGraph"
    ours = [
        x._replace(target=x.target.replace(theirs, f"{__name__}:Graph")) for x in patches.TORCH if theirs in x.target
    ]
    patching.install(ours)
