"""What a bug report should hold: the engines, the hardware, and what was found in a model."""

import argparse
import sys

from langchain_localllm import load_chat_model
from langchain_localllm._cli import report


def _main() -> None:
    parser = argparse.ArgumentParser("python -m langchain_localllm", description=__doc__)
    parser.add_argument("model", nargs="?", help="a path or a Hugging Face id")
    parser.add_argument("options", nargs="*", type=report.option, metavar="name=value")
    args = parser.parse_args()
    try:
        report.show(report.machine())
        if args.model:
            report.show([("Model", args.model)])
            with load_chat_model(args.model, **dict(args.options)) as chat:
                report.show(report.model(chat))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")


if __name__ == "__main__":
    _main()
