"""Arrays in a GPU's memory. `array` has tcdsl's own class, and `foreign` views other libraries' arrays as that."""
