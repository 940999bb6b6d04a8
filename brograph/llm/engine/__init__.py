"""What runs every generation: the scheduler, the cache of keys and values, the sampler and the compiled network."""
