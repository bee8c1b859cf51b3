"""Running kernels: arrays, targets, the JIT, threads, scratch memory and the disk cache."""
