"""Kernels in any C-like language: `backend.generate(CDialect(...))`."""
