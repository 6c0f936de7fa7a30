"""`kvslice explain`: what the plugin would do for a model, from its config alone."""
