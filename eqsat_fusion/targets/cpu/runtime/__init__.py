"""Links compiled kernels to memory, and calls them."""
