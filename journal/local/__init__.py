"""What the file and SQLite stores need from the operating system."""
