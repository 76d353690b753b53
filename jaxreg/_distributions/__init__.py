"""The distributions in which results are handed out."""
