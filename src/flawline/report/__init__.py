"""Self-contained HTML reports on a run and on a data set."""
