"""SQLite and PostgreSQL, through ADBC."""
