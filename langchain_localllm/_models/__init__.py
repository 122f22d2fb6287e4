"""The LangChain classes."""
