"""Renderers spell statements in a language, and decide nothing. No user's text becomes code."""
