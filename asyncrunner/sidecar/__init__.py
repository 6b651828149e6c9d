"""A runner behind HTTP, and its client."""
