"""`DeviceMesh`, and the arguments that describe one."""
