"""Tool calls as models write them: reading them, and the grammars that keep them valid."""
