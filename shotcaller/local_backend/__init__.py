"""Starts a local model server: vLLM where it can run, otherwise llama.cpp."""
