"""What the CPU and GPU schedulers share."""
