"""Asks execution providers what they support, and repairs a plan until each of its pieces loads."""
