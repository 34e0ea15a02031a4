"""What a plugin declares about its compiler, and the kernels that the declaration registers."""
