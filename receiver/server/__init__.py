"""The sidecar's processes, listeners and signals."""
