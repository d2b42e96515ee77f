"""What routes share: reading requests, guarding them, and writing replies."""
