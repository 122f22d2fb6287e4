"""Answers from your own notes: python cookbook/rag.py [MODEL] [EMBEDDING_MODEL]"""

import sys

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore

from langchain_localllm import HuggingFaceEmbeddings, load_chat_model

NOTES = [
    "The boiler is serviced every October.",
    "The spare key is under the blue flowerpot.",
    "Recycling is collected on Thursdays.",
]
PROMPT = ChatPromptTemplate.from_template("{notes}\n\nAnswer from the text above: {question}")


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2",
) -> None:
    with (
        HuggingFaceEmbeddings(model=embedding_model) as embeddings,
        load_chat_model(model, temperature=0, max_tokens=40) as chat,
    ):
        nearest = InMemoryVectorStore.from_texts(NOTES, embeddings).as_retriever(
            search_kwargs={"k": 1}
        )
        notes = nearest | (lambda found: "\n".join(note.page_content for note in found))
        chain = {"notes": notes, "question": RunnablePassthrough()} | PROMPT | chat
        print(chain.invoke("Where is the spare key?").text)


if __name__ == "__main__":
    main(*sys.argv[1:])
