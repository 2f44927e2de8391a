"""What `diagdist reduce` adds to the agent. It only ever runs inside the sandbox."""
