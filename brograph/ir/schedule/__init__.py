"""From a graph to steps: which nodes share a kernel, in what order those run, and where their results lie."""
