"""From a graph to something that runs, with its caches and options. It knows no `Tensor`."""
