"""What a server keeps under its data folder: models, plans and jobs, indexed in SQLite."""
