"""The doors, HTTP and the command line, over one set of use cases."""
