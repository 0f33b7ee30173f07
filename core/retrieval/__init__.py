"""kNN retrieval of demonstrations from a fixed corpus."""
