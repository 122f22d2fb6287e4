"""Finds a template's reply syntax, by probing it or from the records of named families."""
