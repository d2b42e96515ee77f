"""Each module here is found by itself. Its `router` needs the token, and its `public` does not."""
