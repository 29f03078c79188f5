"""Native code for eager mode."""
