"""Parses a reply's text into reasoning, text and calls."""
