"""Points coding agents at the server, and takes that back."""
