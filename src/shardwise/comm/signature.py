"""Signatures: short descriptions of collectives, which all ranks of a group must agree on."""

from typing import Any

# (kind, dtype, size, detail, tag, ranks, thread). A plain tuple, since every collective builds one.
Signature = tuple[Any, ...]
