"""The sidecar's listeners and their connections."""
