"""The `partita` command."""
