"""One module for each command. Its function has the same name, and imports what it needs only when run."""
