"""What a layout costs in time and memory."""
