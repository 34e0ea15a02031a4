"""Places, types, devices, memory and tensors. Nothing here knows about ops or plugins."""
