"""Agent loops that run on the node, in a worker container, while their trainer comes and goes."""
