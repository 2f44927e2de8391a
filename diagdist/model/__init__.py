"""The types that all other packages share: reports, stacks and histories of calls."""
