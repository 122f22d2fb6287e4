"""Answers from your own notes: python cookbook/rag.py [MODEL] [EMBEDDING_MODEL] [RERANKER]"""

import sys

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.runnables import RunnablePassthrough
from langchain_core.vectorstores import InMemoryVectorStore

from langchain_localllm import HuggingFaceEmbeddings, Reranker, load_chat_model

NOTES = [
    "The boiler is serviced every October.",
    "The spare key is under the blue flowerpot.",
    "The key to a good loaf is a hot oven.",
    "Recycling is collected on Thursdays.",
]
PROMPT = ChatPromptTemplate.from_template("{notes}\n\nAnswer from the text above: {question}")


def main(
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    embedding_model: str = "sentence-transformers/all-MiniLM-L6-v2",
    reranking_model: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
) -> None:
    with (
        HuggingFaceEmbeddings(model=embedding_model) as embeddings,
        Reranker(model=reranking_model, top_n=1) as reranker,
        load_chat_model(model, temperature=0, max_tokens=40) as chat,
    ):
        store = InMemoryVectorStore.from_texts(NOTES, embeddings)

        def notes(question: str) -> str:
            # Vectors find candidates quickly, and the reranker reads each beside the question.
            best = reranker.compress_documents(store.similarity_search(question, k=3), question)
            return "\n".join(note.page_content for note in best)

        chain = {"notes": notes, "question": RunnablePassthrough()} | PROMPT | chat
        print(chain.invoke("Where is the spare key?").text)


if __name__ == "__main__":
    main(*sys.argv[1:])
