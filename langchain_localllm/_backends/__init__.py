"""One subpackage for each engine. Importing one of its modules may import that engine."""
