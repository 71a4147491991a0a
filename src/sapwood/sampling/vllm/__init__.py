"""Sampling through vLLM's servers, over HTTP. vLLM lives in an environment of its own, and is never imported."""
