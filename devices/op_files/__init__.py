"""Files that list operators: plain lists, and the tables that vendors publish."""
