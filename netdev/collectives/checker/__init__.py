"""Proves a schedule right for every timing, all data and any size of element, or says what is wrong with it."""
