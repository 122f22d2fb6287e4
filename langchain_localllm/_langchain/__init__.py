"""The public classes: LangChain's methods, callbacks and results."""
