"""`torch.compile`, with any backend.

Dynamo traces the single-device program: its fake DTensors compute on global shapes (`traced`), and a
call that names a layout is one node (`nodes`). That graph then runs once on fake local tensors, through
the ordinary dispatch, and what the backend gets is plain operators and collectives (`local_graph`). So
autograd is on the local tensors here too. `dynamo` holds the hooks.
"""
