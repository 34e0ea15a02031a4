"""The kernel IR: scalar expressions, tiles, the statements on them, and their rewrites."""
