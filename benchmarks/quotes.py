"""A Quote's decoding speed beside a plain string's: python -m benchmarks.quotes [GGUF]

Both are tools in one prompt. The grammar has the whole source, but the model is shown only its
start: that makes each token cheaper, and so the grammar's share larger. The times are CPU times.
"""

import statistics
import sys
import time
import warnings

from langchain_localllm import ChatLlamaCpp
from tests.support.calls import PLAIN, tool
from tests.support.models import SMALL, gguf
from tests.support.processes import ROOT

SOURCE_TOKENS, ROUNDS, SHORT, LONG = 8000, 3, 24, 124
ABRIDGING = PLAIN.replace("m.content", "m.content[:900]")
TOOLS = [
    tool("plain", "Save a passage.", required=["text"], text={"type": "string"}),
    tool("quote", "Save a passage.", required=["text"], text={"type": "string", "format": "quote"}),
]


def main(model=None):
    warnings.filterwarnings("ignore", "A call was cut off")
    options = {"temperature": 0, "speculate": False, "stop_on_repetition": False}
    with ChatLlamaCpp(model=model or gguf(SMALL), chat_template=ABRIDGING, **options) as chat:
        pages = "".join(page.read_text("utf-8") for page in sorted((ROOT / "docs").glob("*.md")))
        source = chat.detokenize(chat.tokenize(pages)[:SOURCE_TOKENS])
        # Without its closing mark, each string goes on until `max_tokens`.
        pieces = chat._session._acquire().model.info.vocabulary.pieces
        marks = [token for token, piece in enumerate(pieces) if b'"' in piece]

        def seconds(name, tokens):
            model = chat.bind_tools(TOOLS, tool_choice=name, custom_token_bans=marks)
            started = time.process_time()
            reply = model.invoke(f"Save the first paragraph.\n\n{source}", max_tokens=tokens)
            assert reply.usage_metadata["output_tokens"] == tokens
            return time.process_time() - started

        seconds("plain", SHORT)
        building = seconds("quote", SHORT) - seconds("quote", SHORT)
        print(f"{len(source):,} characters; building the grammar takes {building:.2f} s")
        ratios = {"each further token": [], f"a whole reply of {LONG} tokens": []}
        for _ in range(ROUNDS):
            plain, quote = ([seconds(n, SHORT), seconds(n, LONG)] for n in ("plain", "quote"))
            further, whole = ratios.values()
            further.append((plain[1] - plain[0]) / (quote[1] - quote[0]))
            whole.append(plain[1] / quote[1])
        for name, found in ratios.items():
            spread = f"{min(found):.2f} to {max(found):.2f}"
            print(
                f"A Quote's speed / a string's, {name}: {statistics.median(found):.2f} ({spread})"
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
