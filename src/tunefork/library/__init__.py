"""From the name of a model to a GGUF file on this machine: the catalog, downloads and conversion."""
