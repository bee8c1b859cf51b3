"""Other libraries' arrays. `kinds` imports no such library; the other modules load once a PyTorch tensor is seen."""
