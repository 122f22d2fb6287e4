"""A record for each line of a long file: python cookbook/records.py TEXTS FOLDER [MODEL]

It writes `sure.jsonl` and `unsure.jsonl` to the folder. Run it again after a kill, and it goes on.
"""

import json
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field
from tqdm import tqdm

from langchain_localllm import load_chat_model

SURE = 0.8  # Choose it by checking a sample of your own rows.


class Order(BaseModel):
    city: str = Field(max_length=40)
    product: str = Field(max_length=40)
    quantity: int


def row_of(result: Any) -> dict[str, Any]:
    """Return a record with the confidence of its least sure field, or why there is none."""
    if error := result if isinstance(result, Exception) else result["parsing_error"]:
        return {"error": str(error), "confidence": 0}
    confidence = result["raw"].response_metadata["confidence"]
    return {"record": result["parsed"].model_dump(), "confidence": min(confidence.values())}


def extract(texts: list[str], model: str, database: sqlite3.Connection, bar: Any) -> None:
    with load_chat_model(model, temperature=0, max_tokens=100, field_confidence=True) as chat:
        reader = chat.with_structured_output(Order, include_raw=True)
        results = reader.batch_as_completed(texts, {"max_concurrency": 16}, return_exceptions=True)
        for index, result in results:
            with database:  # A row is saved whole or not at all, whenever the process is killed.
                row = json.dumps(row_of(result))
                database.execute("INSERT INTO done VALUES (?, ?)", (texts[index], row))
            bar.update()


def main(file: str, folder: str, model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct") -> None:
    texts = [line for line in Path(file).read_text("utf-8-sig").split("\n") if line.strip()]
    Path(folder).mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(Path(folder, "progress.db"))) as database:
        database.execute("CREATE TABLE IF NOT EXISTS done (text TEXT PRIMARY KEY, row TEXT)")
        done = dict(database.execute("SELECT text, row FROM done"))
        if left := [text for text in dict.fromkeys(texts) if text not in done]:
            with tqdm(total=len(texts), initial=len(texts) - len(left)) as bar:
                extract(left, model, database, bar)
        done = dict(database.execute("SELECT text, row FROM done"))

    rows = [{"text": text, **json.loads(done[text])} for text in texts]
    for name, is_sure in (("sure", True), ("unsure", False)):
        kept = [row for row in rows if (row["confidence"] >= SURE) == is_sure]
        lines = (json.dumps(row, ensure_ascii=False) + "\n" for row in kept)
        Path(folder, f"{name}.jsonl").write_text("".join(lines), "utf-8")
        print(f"{len(kept)} {name}")


if __name__ == "__main__":
    main(*sys.argv[1:])
