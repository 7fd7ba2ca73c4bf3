"""The job that this process is a rank of: who the others are, and noticing when they fail."""
