"""Between text and token ids: the tokenizer, the chat template and the stream of a reply."""
