"""`kvslice explain` says what the plugin would do for a model, from its config alone."""
