"""What runs when, on which buffers and on which thread."""
