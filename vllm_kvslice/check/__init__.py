"""What `kvslice check` runs: a report of the set-up, and proofs on the device at hand."""
