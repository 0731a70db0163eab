"""Models out of the process, and into other libraries."""
