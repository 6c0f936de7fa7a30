"""Accuracy with and without the plugin, through lm-eval. `tasks/` is for its --include_path."""
