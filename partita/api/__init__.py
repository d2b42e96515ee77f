"""One function for each job. The command line and the server call these."""
