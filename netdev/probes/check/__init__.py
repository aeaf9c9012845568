"""The live check: probes between the ranks of a job, and who is to blame for those that fail."""
