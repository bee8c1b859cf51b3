"""The three intermediate forms, in the order that a def passes through them: `tensor`, `nests` and `loops`."""
