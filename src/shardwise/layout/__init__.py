"""Which rank holds which elements of a tensor. Needs no torch."""
