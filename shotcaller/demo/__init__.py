"""An end-to-end demo that runs on one machine with a small model."""
