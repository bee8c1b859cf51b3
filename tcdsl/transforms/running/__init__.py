"""Running reductions: what one is, and its form as a loop for derivatives."""
