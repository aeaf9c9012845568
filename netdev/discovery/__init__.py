"""The live machine, a sysfs tree or a file, to a Host."""
