"""How many records each method of structured output gets right: python -m benchmarks.extraction"""

import argparse
from collections import Counter

from benchmarks.extraction_cases import SCHEMAS, records_of, wrong_fields
from langchain_localllm import load_chat_model
from tests.support.models import NATIVE_TOOLS, gguf

METHODS = ("json_schema", "function_calling")


def misses(chat, schema, method, count):
    """For each record, its wrong fields."""
    records = list(records_of(schema, count))
    extract = chat.with_structured_output(schema, method=method, include_raw=True)
    results = extract.batch([record.text for record in records], {"max_concurrency": 16})
    return [wrong_fields(r, result["parsed"]) for r, result in zip(records, results, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as Q8_0")
    parser.add_argument("--slice", choices=SCHEMAS, default="report")
    parser.add_argument("--per-schema", type=int, default=34)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    args = parser.parse_args()
    with load_chat_model(gguf(args.repo), temperature=0, max_tokens=150, reasoning=False) as chat:
        for method in args.methods:
            found = [
                fields
                for schema in SCHEMAS[args.slice]
                for fields in misses(chat, schema, method, args.per_schema)
            ]
            wrong = Counter(field for fields in found for field in fields)
            print(f"| {method} | {found.count([])} of {len(found)} | {dict(wrong)} |", flush=True)


if __name__ == "__main__":
    main()
