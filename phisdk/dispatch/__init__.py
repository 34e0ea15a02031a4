"""From a call of an op to a kernel: declarations, backends, selection and PrepareData."""
