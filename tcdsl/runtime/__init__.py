"""Running kernels: arrays, targets, the JIT and threads."""
