"""The kernel compiler: from a call to loops, to a scheduled kernel, to C or Triton source."""
