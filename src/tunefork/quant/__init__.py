"""Number formats: weight blocks, quantized activations and KV codecs."""
