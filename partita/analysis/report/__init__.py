"""A plan as one self-contained HTML file, or as DOT."""
