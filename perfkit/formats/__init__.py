"""Plain data and its JSON: graphs, plans and sizes."""
