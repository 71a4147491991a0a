"""All that sapwood knows about transformers: reading a model, probing it and running it."""
