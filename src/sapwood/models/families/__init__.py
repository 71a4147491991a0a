"""All that sapwood knows about particular families of models: `text` for decoders, `vision` for their images."""
