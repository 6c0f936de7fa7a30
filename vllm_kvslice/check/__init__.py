"""`kvslice check` reports the set-up, and tests the kernels on this device."""
