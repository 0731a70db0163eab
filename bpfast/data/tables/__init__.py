"""Reads the columns of a raw table, and encodes them as inputs."""
