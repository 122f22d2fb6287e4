"""Lists the fields of the classes that people move from, in the benchmark's environment.

.venv/bench/bin/python -I tests/support/old_fields.py > tests/support/old_fields.json
"""

import json

import langchain_huggingface as huggingface
from langchain_community import chat_models, embeddings, llms

CLASSES = (
    *(llms.LlamaCpp, chat_models.ChatLlamaCpp, embeddings.LlamaCppEmbeddings),
    *(llms.VLLM, llms.Aphrodite, llms.CTransformers),
    *(huggingface.HuggingFacePipeline, huggingface.ChatHuggingFace),
    huggingface.HuggingFaceEmbeddings,
)
print(json.dumps({cls.__name__: " ".join(cls.model_fields) for cls in CLASSES}, indent=2))
