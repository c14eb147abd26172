"""The readers and sinks of file formats."""
