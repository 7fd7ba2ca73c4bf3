"""What a DTensor is made of: its spec, and reading, writing and rebinding its local tensor."""
