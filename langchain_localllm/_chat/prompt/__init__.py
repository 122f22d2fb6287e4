"""From messages to a prompt's text: history, escaping, templates and their sandbox."""
