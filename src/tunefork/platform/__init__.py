"""Memory, limits and waits, as each operating system offers them."""
