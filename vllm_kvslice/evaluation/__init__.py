"""This package scores accuracy with and without the plugin.

Its `tasks/` folder is for lm-eval's --include_path.
"""
