"""What would make a plan better."""
