"""Turns requests into token streams. Knows no engine, message or tool."""
