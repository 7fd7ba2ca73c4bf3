"""The ways that bytes travel between ranks: shared memory, and torch.distributed's backends."""
