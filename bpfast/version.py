"""The version of bpfast."""

VERSION = "0.1.0"
