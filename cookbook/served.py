"""An agent that searches notes, with all its models on one server.

pip install langchain langchain-openai
localllm serve --config cookbook/models.toml
python cookbook/served.py [URL] [API_KEY]
"""

import sys

from langchain.agents import create_agent
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from openai import OpenAI

NOTES = [
    "The boiler is serviced every October.",
    "The spare key is under the blue flowerpot.",
    "The key to a good loaf is a hot oven.",
    "Recycling is collected on Thursdays.",
]


def main(url: str = "http://localhost:8000/v1", api_key: str = "none") -> None:
    client = OpenAI(base_url=url, api_key=api_key)
    embeddings = OpenAIEmbeddings(
        model="search", base_url=url, api_key=api_key, check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts(NOTES, embeddings)

    def search_notes(query: str) -> str:
        """Search the user's notes about their home."""
        vector = embeddings.embed_query(query, extra_body={"input_type": "query"})
        found = [note.page_content for note in store.similarity_search_by_vector(vector, k=3)]
        request = {"model": "rerank", "query": query, "documents": found, "top_n": 1}
        [best] = client.post("/rerank", body=request, cast_to=object)["results"]
        print("Found:", found[best["index"]])
        return found[best["index"]]

    agent = create_agent(ChatOpenAI(model="agent", base_url=url, api_key=api_key), [search_notes])
    state = agent.invoke({"messages": ["Search my notes: where is the spare key?"]})
    print("Agent:", state["messages"][-1].text)


if __name__ == "__main__":
    main(*sys.argv[1:])
