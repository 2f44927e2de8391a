"""Starting, watching and ending every process that diagdist runs."""
