"""Reading and writing the folders that `from_pretrained` opens."""
