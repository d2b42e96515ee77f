"""The routes. The server finds each module here by itself: its `router` needs the token, and its `public` does not."""
