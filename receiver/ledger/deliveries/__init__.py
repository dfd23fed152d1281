"""Recording deliveries."""
