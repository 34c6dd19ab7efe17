"""Keras's formats, and the names that it gives weights."""
