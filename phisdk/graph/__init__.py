"""Whole programs: recording, fusion, placement and execution."""
