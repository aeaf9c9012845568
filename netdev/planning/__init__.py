"""Which NIC for which rank, that choice in each framework's terms, and what is wrong with a host or a cluster."""
