"""Loads a dataset object in the trainer's own child processes, in place of torch's DataLoader.

The sampler runs in the trainer, as in torch. A batch is a pure function of its indices and a seed,
so any worker can make it, and make it again.
"""
