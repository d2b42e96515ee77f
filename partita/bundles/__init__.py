"""The stored format: its schemas and versions, and writing and opening it."""
