"""Finding out what is wrong with a machine or with a running pool."""
