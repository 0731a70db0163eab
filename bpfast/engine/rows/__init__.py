"""The user's rows, read in place."""
