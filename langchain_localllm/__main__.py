"""`python -m langchain_localllm` runs `localllm info`."""

import sys

from langchain_localllm._cli.commands import main

if __name__ == "__main__":
    main(["info", *sys.argv[1:]], prog_name="localllm")
