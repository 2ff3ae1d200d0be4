"""The guard: a policy, a store and the outputs, joined. It needs no span."""
