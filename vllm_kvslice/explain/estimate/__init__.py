"""The gain on a trace, worked out without a GPU: `kvslice explain --trace`."""
