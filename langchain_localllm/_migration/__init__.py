"""Translates the arguments of other packages' model classes into our options."""
