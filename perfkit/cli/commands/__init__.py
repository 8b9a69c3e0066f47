"""One module a command, holding a function of the same name that imports what it needs when run."""
