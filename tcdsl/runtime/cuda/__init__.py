"""CUDA C compiled and run. `nvrtc` compiles with no GPU, `driver` opens one through pycuda, and `launch` runs on it."""
