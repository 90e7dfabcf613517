"""The SQLite archive of results and images."""
