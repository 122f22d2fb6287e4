"""Whether a model still answers general questions when unrelated tools are bound.

python -m benchmarks.questions
"""

import argparse
import re

from benchmarks.question_cases import QUESTIONS, TOOLS
from langchain_localllm import load_chat_model
from tests.support.models import NATIVE_TOOLS, gguf


def answered(chat, questions):
    """Return the questions that get a right answer in prose."""
    replies = chat.batch(list(questions), {"max_concurrency": 16})
    return {
        question
        for (question, pattern), reply in zip(questions.items(), replies, strict=True)
        if re.search(pattern, reply.text, re.IGNORECASE) and not reply.tool_calls
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repo", default=NATIVE_TOOLS, help="a checkpoint, which runs as Q8_0")
    parser.add_argument("--slice", choices=QUESTIONS, default="report")
    args = parser.parse_args()
    questions = QUESTIONS[args.slice]
    with load_chat_model(gguf(args.repo), temperature=0, max_tokens=48, reasoning=False) as chat:
        known = answered(chat, questions)
        print(f"Without tools: {len(known)} of {len(questions)}", flush=True)
        for name, tools in TOOLS[args.slice].items():
            for review in (True, False):
                bound = chat.bind_tools(tools, review_calls=review)
                still = answered(bound, {question: questions[question] for question in known})
                print(f"{name}, review_calls={review}: {len(still)} of {len(known)}", flush=True)


if __name__ == "__main__":
    main()
