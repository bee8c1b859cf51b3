"""Arrays in a GPU's memory. `array` is the one form that the API takes, and `foreign` converts other libraries'."""
