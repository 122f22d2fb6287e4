"""OpenAI's request fields and response shapes, and the HTTP server that offers them."""
