"""All that Partita knows about what earlier releases stored, with one module for each format.

A format's reader calls its migration when it opens the data, so that all other code knows only today's form.
Migrations work on plain JSON, SQL and files. One that used today's classes would change whenever they do.
"""
