"""One file a protocol: from its request to a conversation, and from a reply's parts to its events."""
