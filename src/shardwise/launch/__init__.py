"""Starting ranks: spawn and the command line."""
