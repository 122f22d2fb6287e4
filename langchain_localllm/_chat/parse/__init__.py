"""From a reply's text to reasoning, text and calls."""
