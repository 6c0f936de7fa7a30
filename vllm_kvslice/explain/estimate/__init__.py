"""`kvslice explain --trace` estimates the gain on recorded traffic, without a GPU."""
