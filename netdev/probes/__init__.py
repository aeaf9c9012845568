"""Measurements that move real bytes."""
