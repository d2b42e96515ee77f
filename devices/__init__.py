"""What a device supports and what it costs."""
