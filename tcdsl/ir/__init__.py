"""The tensor IR: nodes, types, builtins, index algebra and printer."""
