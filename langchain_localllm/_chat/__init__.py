"""Turns messages into prompts and grammars, and replies into messages. Knows no engine."""
