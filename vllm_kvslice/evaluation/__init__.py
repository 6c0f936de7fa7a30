"""Scores accuracy with and without the plugin. `tasks/` is for lm-eval's --include_path."""
