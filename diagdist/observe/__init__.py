"""Observe a running job on this node, and describe what each of its processes does."""
