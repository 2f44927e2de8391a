"""torch imports more after distributed_c10d, and the agent counts on that."""
