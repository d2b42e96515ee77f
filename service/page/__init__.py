"""The page at `/`: a form in front of the HTTP API, with the report beside it."""
