"""Files and the environment, to one frozen configuration."""
