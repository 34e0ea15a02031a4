"""One lowering of calls to loops, and the C printer for it."""
