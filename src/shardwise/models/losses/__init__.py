"""What the loss of a microbatch is a mean of, so that `forward_backward` can weigh it."""
