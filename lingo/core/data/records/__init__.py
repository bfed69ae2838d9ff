"""Files of records: finding them, checking them, and reading them in a reproducible order."""
