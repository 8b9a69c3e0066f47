"""Pictures and files that describe a placement search."""
