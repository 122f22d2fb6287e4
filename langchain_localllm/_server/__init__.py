"""OpenAI's request fields and response shapes, over the LangChain classes."""
