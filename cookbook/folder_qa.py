"""Answers with quotations: python cookbook/folder_qa.py FOLDER QUESTION [MODEL] [RERANKER]"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from langchain_core.documents import Document
from langchain_core.messages import HumanMessage
from pydantic import BaseModel, Field

from langchain_localllm import Quote, Reranker, load_chat_model

NOT_FOUND = "That is not in these documents."
# Up to 2,000 characters of a paragraph, ending with a word where one ends.
PASSAGE = re.compile(r"\S(?:(?!\n\s*\n).){0,2000}(?=\s|\Z)|\S{1,2000}", re.DOTALL)


class Answer(BaseModel):
    """The answer to a question about some passages."""

    evidence: list[Quote] = Field(max_length=3, description="The sentences that answer it, if any")
    answer: str


def passages_in(folder: Path) -> Iterator[Document]:
    for file in sorted(path for path in folder.rglob("*") if path.suffix in (".txt", ".md")):
        text, line, at = file.read_text("utf-8-sig"), 1, 0
        for passage in PASSAGE.finditer(text):
            line, at = line + text.count("\n", at, passage.start()), passage.start()
            yield Document(passage[0], metadata={"file": file.relative_to(folder), "line": line})


def main(
    folder: str,
    question: str,
    model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    reranking_model: str = "cross-encoder/ms-marco-MiniLM-L6-v2",
) -> None:
    if not (passages := list(passages_in(Path(folder)))):
        sys.exit(f"{folder} has no text in .txt or .md files.")
    # For thousands of passages, find candidates by their vectors first, as rag.py does.
    with Reranker(model=reranking_model, min_score=0.1) as reranker:
        best = reranker.compress_documents(passages, question)
    if not best:
        return print(NOT_FOUND)

    # With a message for each passage, a quotation's `message` is the index of its passage.
    messages = [*(HumanMessage(passage.page_content) for passage in best), HumanMessage(question)]
    with load_chat_model(model, temperature=0, max_tokens=400) as chat:
        result = chat.with_structured_output(Answer, include_raw=True).invoke(messages)
    if result["parsing_error"]:
        raise result["parsing_error"]

    # A quotation of the question is no evidence, and nor is one that the model was pushed onto.
    metadata = result["raw"].response_metadata
    steered = {one.get("path") for one in metadata["interventions"] if one["kind"] == "steered"}
    quotes = [
        q for q in metadata["quotes"] if q["message"] < len(best) and q["path"] not in steered
    ]
    print(result["parsed"].answer if quotes else NOT_FOUND)
    for quote in quotes:
        text, place = best[quote["message"]].page_content, best[quote["message"]].metadata
        line = place["line"] + text.count("\n", 0, quote["start"])
        print(f"{place['file']}:{line}: {text[quote['start'] : quote['end']]!r}")


if __name__ == "__main__":
    main(*sys.argv[1:])
