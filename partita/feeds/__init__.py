"""A plan's feeds: checking them, making them up, and carrying state from one step to the next."""
