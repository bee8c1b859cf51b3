"""What several steps of lowering share."""
