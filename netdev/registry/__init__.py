"""Opened devices, shared by key, and what a lease makes on them."""
