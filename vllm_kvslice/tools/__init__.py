"""Small utilities that several commands share."""
