"""The limits that a plan must keep: checking them, meeting them, and saying why nothing does."""
