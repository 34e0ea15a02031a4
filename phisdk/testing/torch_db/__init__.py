"""PyTorch's own databases of ops, modules and optimizers, on a backend against the CPU.

`runner` needs a process of its own, since importing the databases freezes `torch.backends`.
"""
