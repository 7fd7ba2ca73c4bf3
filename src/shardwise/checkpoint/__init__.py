"""Saving and loading, on any mesh."""
