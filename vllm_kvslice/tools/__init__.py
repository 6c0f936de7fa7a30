"""What the commands share: the device, a server of our own, and the set-ups that they compare."""
