"""The cases that `benchmarks/run.py` measures."""
