"""From a pair of layouts to the steps that turn one into the other. Needs no torch."""
