"""Groups of ranks, their collectives on plain tensors, and the transports behind them."""
