# Faults between the nodes of a cluster.
